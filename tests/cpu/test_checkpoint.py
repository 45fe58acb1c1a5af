"""Reading checkpoints, and the reference on what was read."""

import io
import json
import os

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import checkpoint as reading
from cupy_ep import reference
from cupy_ep.checkpoint.families import FAMILIES
from cupy_ep.cli import main
from tests import checkpoints, compare
from tests.checkpoints import EXPERTS, HIDDEN, LAYER, deepseek_fp8, shard_for_each_expert, write
from tests.conftest import needs_nvrtc

DOWN = "mlp.experts.3.down_proj"


def test_every_family_has_a_model_to_test_with():
    assert set(checkpoints.MODELS) == set(FAMILIES)


@pytest.mark.parametrize("options", [{}, {"save_original_format": False, "max_shard_size": "60KB"}])
@pytest.mark.parametrize("model_type", checkpoints.MODELS)
def test_the_reference_equals_transformers_own_block(tmp_path, model_type, options):
    block = checkpoints.saved_by_transformers(tmp_path, model_type, **options)
    checkpoint = ep.Checkpoint(tmp_path)
    has_dense_layer = model_type in ("qwen3_moe", "deepseek_v3", "kimi_k2", "glm4_moe")
    assert checkpoint.layers == ([1] if has_dense_layer else [0, 1])
    assert checkpoint.config(max_tokens=9, timeout=1) == ep.Config(EXPERTS, 2, HIDDEN, 9, timeout=1)
    x = np.random.default_rng(0).standard_normal((200, HIDDEN)).astype("bfloat16")
    compare.rows_are_near(reference.moe(x, *checkpoint.read(LAYER)), block(x))


def test_fp8_blocks_stay_as_they_are(tmp_path):
    config, tensors, _ = deepseek_fp8()
    router, experts, shared = ep.Checkpoint(write(tmp_path, config, tensors)).read(LAYER, [5, 3])
    assert (router.scoring, router.num_groups, router.top_groups, router.scale) == (
        "sigmoid",
        4,
        2,
        2.5,
    )
    assert router.weight.dtype == "bfloat16"
    for part, index, module in ((experts, 1, "experts.3"), (shared, 0, "shared_experts")):
        for field, suffix in (("", "weight"), ("_scales", "weight_scale_inv")):
            gate, up, down = (
                tensors[f"mlp.{module}.{m}_proj.{suffix}"] for m in ("gate", "up", "down")
            )
            assert (
                getattr(part, f"gate_up{field}")[index].tobytes() == gate.tobytes() + up.tobytes()
            )
            assert getattr(part, f"down{field}")[index].tobytes() == down.tobytes()


@pytest.mark.parametrize(
    "options, quantization",
    [
        ({"intermediate": 192}, None),
        ({"block": (96, 96)}, None),
        ({"block": (1, 999), "scale_name": "weight_scale"}, {"quant_method": "compressed-tensors"}),
        (
            {"block": (16, 16), "scale_name": "weight_scale"},
            {"config_groups": {"all": {"weights": {"block_structure": [16, 16]}}}},
        ),
        ({"block": (999, 999), "scale_name": "weight_scale"}, {"quant_method": "fp8"}),
    ],
)
def test_other_fp8_is_widened(tmp_path, options, quantization):
    config, tensors, values = deepseek_fp8(**options)
    config["quantization_config"] = quantization or config["quantization_config"]
    _, experts, _ = ep.Checkpoint(write(tmp_path, config, tensors)).read(LAYER, [3])
    assert experts.down.dtype == "bfloat16"
    gate_up = np.concatenate([values[DOWN.replace("down", name)] for name in ("gate", "up")])
    np.testing.assert_array_equal(experts.gate_up[0].astype("float32"), gate_up)
    np.testing.assert_array_equal(experts.down[0].astype("float32"), values[DOWN])


def test_scales_may_be_bytes_but_are_never_ignored(tmp_path):
    config, tensors, _ = deepseek_fp8()
    wanted = ep.Checkpoint(write(tmp_path, config, tensors)).read(LAYER)[1]
    as_bytes = {k: (127 + np.log2(v)).astype("uint8") for k, v in tensors.items() if "_inv" in k}
    experts = ep.Checkpoint(write(tmp_path, config, tensors | as_bytes)).read(LAYER)[1]
    np.testing.assert_array_equal(experts.gate_up_scales, wanted.gate_up_scales, strict=True)
    upcast = {k: v.astype("bfloat16") for k, v in tensors.items() if k.endswith("proj.weight")}
    with pytest.raises(ep.Error, match="weight_scale_inv would be ignored"):
        ep.Checkpoint(write(tmp_path, config, tensors | upcast)).read(LAYER)


def test_mxfp4_is_widened_and_gate_and_up_are_parted(tmp_path):
    rng, wanted = np.random.default_rng(0), {}
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors = {
        "mlp.router.weight": np.ones((EXPERTS, HIDDEN), "f"),
        "mlp.router.bias": np.ones(EXPERTS, "f"),
    }
    for name, rows, columns in (("gate_up", 192, HIDDEN), ("down", HIDDEN, 96)):
        codes = rng.integers(0, 16, (EXPERTS, rows, columns // 32, 32), "uint8")
        scales = rng.integers(120, 130, codes.shape[:3], "uint8")
        values = np.concatenate([sizes, -sizes])[codes] * 2.0 ** (scales[..., None] - 127.0)
        wanted[name] = values.reshape(EXPERTS, rows, columns)
        wanted[f"{name}_bias"] = rng.standard_normal((EXPERTS, rows)).astype("bfloat16")
        stored = {"blocks": codes[..., 0::2] | codes[..., 1::2] << 4, "scales": scales}
        stored["bias"] = wanted[f"{name}_bias"]
        tensors |= {f"mlp.experts.{name}_proj_{key}": one for key, one in stored.items()}
    config = {"model_type": "gpt_oss", "num_local_experts": EXPERTS, "intermediate_size": 96}
    config["quantization_config"] = {"quant_method": "mxfp4"}
    _, experts, _ = ep.Checkpoint(write(tmp_path, config, tensors)).read(LAYER, range(2, 5))
    assert experts.limit == 7
    for name, array in wanted.items():
        parted = np.concatenate([array[:, 0::2], array[:, 1::2]], 1) if "gate" in name else array
        np.testing.assert_array_equal(getattr(experts, name).astype("f"), parted[2:5].astype("f"))


def test_a_float32_router_is_not_rounded(tmp_path):
    config, tensors, _ = deepseek_fp8()
    weight = tensors["mlp.gate.weight"] = np.full((EXPERTS, 144), 1 / 3, "float32")
    router, _, _ = ep.Checkpoint(write(tmp_path, config, tensors)).read(LAYER, [0])
    np.testing.assert_array_equal(router.weight, weight, strict=True)


def test_only_the_shards_of_the_wanted_experts_are_opened(tmp_path):
    folder = write(tmp_path, *deepseek_fp8()[:2], shard_for_each_expert)
    (folder / "expert-0.safetensors").unlink()
    assert len(ep.Checkpoint(folder).read(LAYER, range(1, EXPERTS))[1].down) == EXPERTS - 1
    with pytest.raises(ep.Error, match=r"expert-0\.safetensors is missing"):
        ep.Checkpoint(folder).read(LAYER)


def test_a_folder_as_users_have_it(tmp_path):
    """With a byte order mark in its config, links for files, and no index."""
    folder = write(tmp_path / "blobs", *deepseek_fp8()[:2], shard_for_each_expert)
    (snapshot := tmp_path / "snap shot").mkdir()
    for path in folder.glob("*.safetensors"):
        (snapshot / path.name).symlink_to(path)
    (snapshot / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    ours, theirs = (ep.Checkpoint(one).read(LAYER)[1] for one in (str(snapshot), folder))
    assert ours.gate_up.tobytes() == theirs.gate_up.tobytes()


@pytest.mark.parametrize(
    "settings, changes, words",
    [
        ({"model_type": "llama"}, {}, "model_type 'llama', and cupy_ep knows deepseek_v3, "),
        ({"hidden_act": "gelu"}, {}, "hidden_act='gelu'"),
        ({"scoring_func": "softmax"}, {}, "scoring_func='softmax'"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quant_method='awq'"),
        ({"quantization_config": {"transform_config": {"a": 1}}}, {}, "transform_config="),
        (
            {"quantization_config": {"weight_block_size": [128]}},
            {},
            "weight_block_size must be two",
        ),
        ({"n_group": 3}, {}, "config.json does not suit cupy_ep: num_groups must divide"),
        ({"num_experts_per_tok": 9}, {}, "config.json does not suit cupy_ep: top_k"),
        ({"n_shared_experts": None}, {}, r"mlp.shared_experts.\S* would be ignored"),
        ({}, {f"{DOWN}.bias": np.ones(144, "f")}, f"{DOWN}.bias would be ignored"),
        ({"hidden_size": None}, {}, "no value for hidden_size"),
        ({"hidden_size": "144"}, {}, "'144', which is no int, for hidden_size"),
        (
            {"n_routed_experts": 4},
            {},
            r"mlp.gate.weight must have shape \[4, 144\], got \[8, 144\]",
        ),
        ({}, {f"{DOWN}.weight": None}, f"no tensor model.layers.1.{DOWN}.weight$"),
        (
            {},
            {f"{DOWN}.weight_scale_inv": None},
            f"no tensor model.layers.1.{DOWN}.weight_scale_inv",
        ),
        (
            {},
            {f"{DOWN}.weight": np.zeros((128, 144), "f")},
            rf"{DOWN}.weight must have shape \[144,",
        ),
        (
            {},
            {f"{DOWN}.weight_scale_inv": np.ones((3, 1), "f")},
            r"scale_inv must have shape \[2, 1\]",
        ),
        ({}, {f"{DOWN}.weight": np.zeros((144, 128), "f")}, f"FP8 or none, but .*{DOWN}"),
        ({}, {f"{DOWN}.weight": np.zeros((144, 128), "int8")}, f"{DOWN}.weight must be one of"),
        ({}, {f"{DOWN}.weight": np.zeros((144, 128), "uint8")}, f"{DOWN}.weight is uint8"),
        (
            {"dtype": "float16"},
            {f"{DOWN}.weight": np.full((144, 128), 1e5, "f")},
            "too large for float16",
        ),
    ],
)
def test_what_is_wrong_with_a_checkpoint_is_named(tmp_path, settings, changes, words):
    config, tensors, _ = deepseek_fp8()
    tensors = {name: one for name, one in (tensors | changes).items() if one is not None}
    with pytest.raises(ep.Error, match=words):
        ep.Checkpoint(write(tmp_path, config | settings, tensors)).read(LAYER)


def test_what_is_wrong_with_a_file_is_named(tmp_path):
    with pytest.raises(ep.Error, match="gone is no folder"):
        ep.Checkpoint(tmp_path / "gone")
    with pytest.raises(ep.Error, match=r"cannot read .*config\.json"):
        ep.Checkpoint(tmp_path)
    file = write(tmp_path, *deepseek_fp8()[:2]) / "model.safetensors"
    with pytest.raises(ValueError, match=r"layer must be one with experts, of \[1\], got 0"):
        ep.Checkpoint(tmp_path).read(0)
    for content in (file.read_bytes()[:-1], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        file.write_bytes(content)
        with pytest.raises(ep.Error, match=r"model\.safetensors is truncated, damaged or"):
            ep.Checkpoint(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ep.Error, match=r"no \.safetensors file; pickles"):
        ep.Checkpoint(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({}))
    with pytest.raises(ep.Error, match="has no weight_map"):
        ep.Checkpoint(tmp_path)


def test_only_a_long_read_shows_progress(tmp_path, monkeypatch):
    checkpoint = ep.Checkpoint(write(tmp_path, *deepseek_fp8()[:2]))
    for quiet_seconds, is_shown in ((600, False), (0, True)):
        monkeypatch.setattr(reading, "_QUIET_SECONDS", quiet_seconds)
        monkeypatch.setattr("sys.stderr", shown := io.StringIO())
        checkpoint.read(LAYER)
        assert ("layer 1" in shown.getvalue()) == is_shown


@needs_nvrtc
def test_the_demo_runs_a_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("cupy_ep.cli.demo.why_no_gpu", lambda: "as a test")
    folder = str(write(tmp_path, *deepseek_fp8()[:2]))
    assert main(["demo", "--model", folder, "-n", "3"]) == 0
    assert "The NumPy reference matches" in capsys.readouterr().out
    assert main(["demo", "--model", folder, "--layer", "0"]) == 1
    assert "--layer must be one with experts, of [1]" in capsys.readouterr().err


def test_the_reference_equals_transformers_on_a_published_model():
    if not (name := os.environ.get("CUPY_EP_TEST_MODEL")):
        pytest.skip("needs $CUPY_EP_TEST_MODEL: see docs/testing.md")
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    folder = pytest.importorskip("huggingface_hub").snapshot_download(name)
    model, seen = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32), []
    block = model.layers[12].block_sparse_moe
    # The block gets what a bfloat16 model would hand it.
    block.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    block.register_forward_hook(lambda _, inputs, out: seen.extend([inputs[0], out]))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(folder)(ep.__doc__, return_tensors="pt"))
    x, wanted = ((one[0] if isinstance(one, tuple) else one)[0].numpy() for one in seen)
    parts = ep.Checkpoint(folder).read(12)
    compare.rows_are_near(reference.moe(x.astype("bfloat16"), *parts), wanted)
