"""Layers from checkpoints."""

import dataclasses
import gc

import numpy as np
import pytest
from safetensors.numpy import save_file

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.libraries import cupy
from tests import checkpoints, compare, samples
from tests.checkpoints import HIDDEN, LAYER, deepseek_fp8, shard_for_each_expert, write

from .support import to_gpu


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", checkpoints.MODELS)
def test_each_family_equals_transformers_own_block(tmp_path, model_type):
    block = checkpoints.saved_by_transformers(tmp_path, model_type)
    checkpoint, rng = ep.Checkpoint(tmp_path), np.random.default_rng(0)
    for tokens in ([70], [5, 70, 1], [9] * 8):
        with ep.LocalCluster(checkpoint.config(max_tokens=70), len(tokens)) as cluster:
            moe = ep.MoE.load(cluster, checkpoint, LAYER)
            x = [cupy.empty((count, HIDDEN), "bfloat16") for count in tokens]
            with ep.capture() as graph:
                replayed = moe(x)
            for _ in range(2):
                for array in x:
                    array.set(rng.standard_normal(array.shape).astype("bfloat16"))
                graph.launch()
                for array, *results in zip(x, replayed, moe(x), strict=True):
                    for out in results:
                        compare.rows_are_near(out.get(), block(array.get()))
            cluster.check()


def loading_rank(group, folder):
    checkpoint, problems = ep.Checkpoint(folder), []
    x = samples.on_grid(np.random.default_rng(group.rank), (5, 144), 2**-2, "bfloat16")
    with ep.Buffer(group, checkpoint.config(max_tokens=8)) as buffer:
        moe = ep.MoE.load(buffer, checkpoint, LAYER)
        assert len(moe.experts.down) == len(buffer.local_experts)
        compare.rows_are_near(moe(to_gpu(x)).get(), reference.moe(x, *checkpoint.read(LAYER)), True)
        buffer.check()

        group.all_gather(b"")
        if group.rank == 1:
            shard = folder / "expert-7.safetensors"
            shard.write_bytes(shard.read_bytes()[:-9])
        for layer in (LAYER, group.rank):
            with pytest.raises(ep.Error) as caught:
                ep.MoE.load(buffer, checkpoint, layer)
            problems.append(str(caught.value))
    return problems


def test_ranks_load_their_own_experts_and_all_hear_of_a_bad_file(tmp_path, spawn):
    folder = write(tmp_path, *deepseek_fp8()[:2], shard_for_each_expert)
    for truncated, different in spawn(loading_rank, 2, folder):
        assert "expert-7.safetensors is truncated" in truncated
        assert "loading layer 0" in different
        assert "loading layer 1" in different


def test_a_rank_needs_no_other_ranks_shards(tmp_path):
    folder = write(tmp_path, *deepseek_fp8()[:2], shard_for_each_expert)
    (folder / "expert-0.safetensors").unlink()
    checkpoint = ep.Checkpoint(folder)
    with ep.LocalCluster(checkpoint.config(max_tokens=8), 2) as cluster:
        assert len(ep.MoE.load(cluster.buffers[1], checkpoint, LAYER).experts.down) == 4


def test_a_buffer_of_another_shape_is_refused(tmp_path, alone):
    checkpoint = ep.Checkpoint(write(tmp_path, *deepseek_fp8()[:2]))
    with pytest.raises(ValueError, match="hidden must be the checkpoint's, 144, got 256"):
        ep.MoE.load(alone, checkpoint, LAYER)


def test_ranks_that_call_different_layers_are_told(tmp_path):
    config, tensors, _ = deepseek_fp8()
    folder = write(tmp_path, config | {"first_k_dense_replace": 0}, tensors)
    save_file(
        {f"model.layers.0.{name}": one for name, one in tensors.items()}, folder / "0.safetensors"
    )
    (folder / "model.safetensors").rename(folder / "1.safetensors")
    assert_are_told_apart([(ep.Checkpoint(folder), layer) for layer in (0, 1)])


SHARED_DOWN = "shared_experts.down_proj.weight"


def base_and_tuned(folder, ending):
    config, base, _ = deepseek_fp8()
    tuned = {name: one[::-1].copy() if name.endswith(ending) else one for name, one in base.items()}
    return [write(folder / "base", config, base), write(folder / "tuned", config, tuned)]


@pytest.mark.parametrize("ending", ["gate.weight", "correction_bias", SHARED_DOWN])
def test_ranks_that_call_different_models_are_told(tmp_path, ending):
    assert_are_told_apart([(ep.Checkpoint(one), LAYER) for one in base_and_tuned(tmp_path, ending)])


def test_ranks_whose_routers_differ_in_a_setting_are_told(tmp_path):
    config, tensors, _ = deepseek_fp8()
    folders = [
        write(tmp_path / str(flag), config | {"norm_topk_prob": flag}, tensors)
        for flag in (False, True)
    ]
    assert_are_told_apart([(ep.Checkpoint(one), LAYER) for one in folders])


def test_a_loaded_layers_arrays_keep_its_name(tmp_path):
    def rebuilt(buffer, *source):
        moe = ep.MoE.load(buffer, *source)
        router, experts = moe.router, dataclasses.replace(moe.experts)
        del moe
        gc.collect()
        return ep.MoE(buffer, router, experts)

    folders = base_and_tuned(tmp_path, "gate.weight")
    assert_are_told_apart([(ep.Checkpoint(one), LAYER) for one in folders], rebuilt)


def rank_with_its_own_model(group, folders):
    checkpoint = ep.Checkpoint(folders[group.rank])
    with (
        ep.Buffer(group, checkpoint.config(max_tokens=8)) as buffer,
        pytest.raises(ep.ConfigMismatchError, match="checkpoints"),
    ):
        ep.MoE.load(buffer, checkpoint, LAYER)


def test_processes_that_load_different_models_are_told_at_once(tmp_path, spawn):
    spawn(rank_with_its_own_model, 2, base_and_tuned(tmp_path, SHARED_DOWN))


def assert_are_told_apart(by_rank, load=ep.MoE.load):
    cluster = ep.LocalCluster(by_rank[0][0].config(max_tokens=8), 2)
    layers = [load(buffer, *own) for buffer, own in zip(cluster.buffers, by_rank, strict=True)]
    x, *outs = (cupy.zeros((3, 144), "bfloat16") for _ in range(3))
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in layers]
    cluster.check()
    for moe, out, stream in zip(layers, outs, streams, strict=True):
        with stream:
            moe(x, out=out)
    with pytest.raises(ep.ConfigMismatchError):
        cluster.check()
