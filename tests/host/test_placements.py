"""Replicated experts: their assignment, a layer's load, and weights that move."""

import dataclasses
import gc
import weakref
from functools import partial

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from tests import checkpoints, compare, samples
from tests.manual import run_snippet

from .support import part_to_gpu, poison, small_config, to_gpu
from .test_moe import FP8, SHAPE, assert_is_the_layer, sample_layer, sample_tokens

EXPERTS, EXTRA = SHAPE["num_experts"], 4
BACKWARDS = np.arange(EXPERTS)[::-1]


def with_spare_slots(**changes):
    return small_config(**SHAPE | {"num_experts": EXPERTS + EXTRA}, **changes)


def shuffled(seed, ranks):
    rng = np.random.default_rng(seed)
    return ep.Placement(rng.permutation(np.r_[:EXPERTS, rng.integers(0, EXPERTS, EXTRA)]), ranks)


def load_of(router, x):
    ids, _ = reference.route(np.concatenate(x), router.weight, router.top_k)
    return np.bincount(ids.ravel(), minlength=EXPERTS)


def test_an_experts_tokens_are_spread_over_its_copies():
    placement = ep.Placement([2, 0, 1, 0, 2, 0], 3)
    # Expert 2 comes with a period that its number of copies shares.
    ids = np.tile([[0, 2], [1, 0]], (600, 1))
    ids_on_gpu = to_gpu(ids)
    with ep.capture() as graph:
        replayed = placement.assign(ids_on_gpu)
    graph.launch()
    slots = placement.assign(to_gpu(ids.astype("int32"))).get()
    compare.same_bits(replayed.get(), slots)
    assert (placement.experts[slots] == ids).all()
    counts = np.bincount(slots.ravel())
    assert counts[[1, 3, 5, 2]].tolist() == [400, 400, 400, 600]
    assert abs(counts[0] - 300) < 30
    assert {placement.assign(ids_on_gpu[:1], rank=r).get()[0, 0] for r in range(3)} == {1, 3, 5}


def test_what_is_no_expert_becomes_no_slot():
    ids = to_gpu(np.array([[-1, -2, 2, 3, 9, 1 << 32, -(1 << 32)]]))
    first, *others = ep.Placement([0, 1, 0, 1], 2).assign(ids).get()[0]
    assert first == -1
    assert not set(others) & set(range(-1, 4))


@pytest.mark.parametrize(
    "reduction, traits, on_gpu", [("exact", FP8, False), ("partial", {"has_bias": True}, True)]
)
def test_a_clusters_graph_follows_each_rebalance(reduction, traits, on_gpu):
    config = with_spare_slots(reduction=reduction)
    parts = sample_layer(small_config(**SHAPE), traits)
    x = [sample_tokens(config, count, count) for count in (9, 0, 40)]
    with ep.LocalCluster(config, 3) as cluster:
        given = (part_to_gpu(one) if on_gpu else one for one in parts[:2])
        moe, tokens = ep.MoE(cluster, *given, placement=shuffled(9, 3)), [*map(to_gpu, x)]
        with ep.capture() as graph:
            out = moe(tokens)
        graph.launch()
        first, load = out[2].get(), moe.expert_load()
        assert load.tolist() == load_of(parts[0], x).tolist()
        for placement in (ep.balance(load, 3, extra=EXTRA), shuffled(0, 3)):
            moe.rebalance(placement)
            assert moe.placement == placement
            poison(out[2])
            graph.launch()
            assert_is_the_layer(out[2], x[2], parts)
            if reduction == "exact":
                compare.same_bits(out[2].get(), first)
        assert moe.expert_load(clear=True).tolist() == (3 * load).tolist()
        assert not moe.expert_load().any()
        cluster.check()


def test_copies_share_the_tokens_and_only_live_ones_count():
    config, parts = with_spare_slots(), sample_layer(small_config(**SHAPE))
    x, ids = sample_tokens(config, 40, 0), np.tile([0, -1, 5], (40, 1))
    placement = ep.Placement([0, 1, 2, 3, 4, 5, 6, 0, 0, 0, 5], 1)
    with ep.LocalCluster(config, 1) as cluster:
        moe = ep.MoE(cluster.buffers[0], *parts, placement=placement)
        out = moe(to_gpu(x), to_gpu(ids), num_tokens=to_gpu(np.int32([32])))
        assert_is_the_layer(out[:32], x[:32], parts, topk_idx=ids[:32])
        assert moe.expert_load().tolist() == [32, 0, 0, 0, 0, 32, 0]
        by_slot = cluster.buffers[0].statistics().tokens_per_expert.tolist()
        assert by_slot == [8, 0, 0, 0, 0, 16, 0, 8, 8, 8, 16]
        moe(to_gpu(x), to_gpu(ids + 2))  # A slot's number, but no expert's.
        with pytest.raises(ep.RoutingError):
            cluster.check()


def rebalancing_rank(group):
    parts = sample_layer(small_config(**SHAPE), FP8, shared={})
    x = [sample_tokens(small_config(**SHAPE), 12 + rank, rank) for rank in range(group.size)]
    own, tokens = x[group.rank], to_gpu(x[group.rank])
    _, plain, _ = sample_layer(small_config(**SHAPE))
    for reduction in ("partial", "exact"):
        with (
            ep.Buffer(group, with_spare_slots(reduction=reduction)) as buffer,
            ep.Buffer(group, buffer.config) as other_buffer,
        ):
            moe = ep.MoE(buffer, *parts)
            sharer = ep.MoE(other_buffer, moe.router, moe.experts, moe.shared)
            assert len(moe.experts.down) == len(buffer.local_experts)
            with ep.capture() as graph:
                out = moe(tokens)
            graph.launch()
            first, load = out.get(), moe.expert_load()
            assert load.tolist() == load_of(parts[0], x).tolist()
            for placement in (shuffled(1, group.size), ep.balance(load, group.size, extra=EXTRA)):
                moe.rebalance(placement)
                poison(out)
                graph.launch()
                assert_is_the_layer(out, own, parts)
                compare.rows_are_near(out.get(), first)
                if reduction == "exact":
                    compare.same_bits(out.get(), first)
            compare.same_bits(sharer(tokens).get(), out.get())

            with pytest.raises(ep.ConfigMismatchError, match=r"placement\.experts"):
                moe.rebalance(shuffled(group.rank, group.size))
            with pytest.raises((ValueError, ep.Error), match="in the buffer's 11 slots"):
                moe.rebalance(ep.balance(load, group.size, extra=EXTRA + (group.rank == 1)))
            slots = placement.experts[buffer.local_experts][group.rank == 1 :]
            too_few = ep.Experts(*(one[slots] for one in (plain.gate_up, plain.down)))
            with pytest.raises((ValueError, ep.Error), match="down must have shape"):
                ep.MoE(buffer, moe.router, too_few, placement=placement)
            moe(tokens, to_gpu(np.full((len(own), 3), 99 * (group.rank == 1))))
            with pytest.raises(ep.Error, match="got 99"):
                moe.rebalance(shuffled(2, group.size))
            assert moe.placement == sharer.placement == placement
            assert_is_the_layer(moe(tokens), own, parts)
            buffer.check()


def test_processes_move_their_weights_under_a_graph(spawn, device):
    spawn(rebalancing_rank, 4 if device == "gpu" else 2)


def manual_rank(group, folder):
    checkpoint = ep.Checkpoint(folder)
    x = samples.on_grid(np.random.default_rng(group.rank), (9, 144), 2**-2, "bfloat16")
    given = {"group": group, "checkpoint": checkpoint, "x": to_gpu(x)}
    names = run_snippet("balance.md", ep=ep, dataclasses=dataclasses, **given)
    assert_is_the_layer(names["out"], x, checkpoint.read(checkpoints.LAYER))
    buffer, moe = names["buffer"], names["moe"]
    buffer.check()

    sharers = [
        ep.MoE(buffer, one.router, one.experts)
        for one in (moe, ep.MoE(buffer, *checkpoint.read(checkpoints.LAYER)))
    ]
    sharers[1].rebalance(moe.placement)
    for call in (
        sharers[group.rank].expert_load,
        partial(sharers[group.rank].rebalance, moe.placement),
    ):
        with pytest.raises(ep.ConfigMismatchError, match="the layer"):
            call()
    return names["moe"].placement, names["load"]


def test_the_manuals_layer_is_rebalanced(spawn, tmp_path):
    folder = checkpoints.write(tmp_path, *checkpoints.deepseek_fp8()[:2])
    for placement, load in spawn(manual_rank, 2, folder):
        assert placement == ep.balance(load, 2, extra=2)


def test_a_placement_that_does_not_fit_is_refused():
    router, experts, _ = sample_layer(small_config(**SHAPE))
    with ep.LocalCluster(with_spare_slots(), 3) as cluster:
        for placement in (shuffled(0, 2), ep.Placement(range(7), 3), ep.Placement(range(11), 3)):
            with pytest.raises(ValueError, match="7 experts in the buffer's 11 slots on 3 ranks"):
                ep.MoE(cluster, router, experts, placement=placement)
        moe = ep.MoE(cluster, router, experts)
        with pytest.raises(TypeError, match="placement must be of type Placement"):
            moe.rebalance(moe.placement.experts)
        with pytest.raises(ValueError, match="that of the layer which has these experts"):
            ep.MoE(cluster, router, moe.experts, placement=shuffled(0, 3))
        with pytest.raises(ep.Error, match="only a MoE on the whole cluster"):
            ep.MoE(cluster.buffers[0], router, experts).expert_load()


def test_no_layer_reads_weights_in_an_order_that_it_does_not_know():
    config, backwards = small_config(**SHAPE), ep.Placement(BACKWARDS, 1)
    router, experts, _ = parts = sample_layer(config, {"has_bias": True})
    x, on_gpu = sample_tokens(config, 9, 0), part_to_gpu(experts)
    with ep.LocalCluster(config, 1) as plain, ep.LocalCluster(with_spare_slots(), 1) as roomy:
        (buffer,) = plain.buffers
        with pytest.raises(ValueError, match="max_scratch_bytes"):
            ep.MoE(buffer, router, on_gpu, max_scratch_bytes=1)

        moe, mixed = (
            ep.MoE(buffer, router, on_gpu),
            dataclasses.replace(on_gpu, down_bias=experts.down_bias),
        )
        rival = ep.MoE(buffer, router, mixed)
        with pytest.raises(ValueError, match="would spoil another layer"):
            moe.rebalance(backwards)
        del rival, mixed
        gc.collect()
        moe.rebalance(backwards)
        del moe
        assert_is_the_layer(
            ep.MoE(buffer, router, dataclasses.replace(on_gpu))(to_gpu(x)), x, parts
        )
        mixed = dataclasses.replace(on_gpu, down_bias=experts.down_bias)
        for where, weights in ((roomy, on_gpu), (plain, mixed)):
            with pytest.raises(ValueError, match="lie in another layer's 7 slots"):
                ep.MoE(where, router, weights)


@pytest.mark.parametrize(
    "slots, ranks, is_whole",
    [([*range(7)] * 2, 2, False), (BACKWARDS, 1, False), (BACKWARDS, 2, True)],
)
def test_experts_that_could_be_all_or_a_ranks_are_refused(slots, ranks, is_whole):
    router, experts, _ = sample_layer(small_config(**SHAPE))
    with (
        ep.LocalCluster(small_config(**SHAPE | {"num_experts": len(slots)}), ranks) as cluster,
        pytest.raises(ValueError, match="all 7 in order, or those in this rank's 7 slots"),
    ):
        buffer = cluster if is_whole else cluster.buffers[0]
        ep.MoE(buffer, router, experts, placement=ep.Placement(slots, ranks))


def test_a_rebalance_spares_a_shared_expert_among_the_routed():
    router, experts, _ = sample_layer(config := small_config(**SHAPE))
    experts = part_to_gpu(experts)
    views = {name: one[:1] for name, one in vars(experts).items() if hasattr(one, "shape")}
    with ep.LocalCluster(config, 1) as cluster:
        moe = ep.MoE(cluster, router, experts, dataclasses.replace(experts, **views))
        with pytest.raises(ValueError, match="would spoil a shared expert"):
            moe.rebalance(ep.Placement(BACKWARDS, 1))
        del moe
        gc.collect()
        ep.MoE(cluster, router, experts).rebalance(ep.Placement(BACKWARDS, 1))
        with pytest.raises(ValueError, match="shared lies in arrays"):
            ep.MoE(cluster, router, experts, dataclasses.replace(experts, **views))


@pytest.mark.parametrize("through_views", [False, True])
def test_arrays_keep_their_order_when_their_layer_is_gone(through_views):
    router, experts, _ = parts = sample_layer(config := small_config(**SHAPE))
    x, arrays = sample_tokens(config, 9, 0), [*map(to_gpu, (experts.gate_up, experts.down))]
    with ep.LocalCluster(config, 1) as cluster:
        layers = [ep.MoE(cluster, router, ep.Experts(*arrays))]
        if through_views:
            layers.append(ep.MoE(cluster, router, ep.Experts(*(one[:] for one in arrays))))
        layers[-1]([to_gpu(x)])
        layers[-1].rebalance(ep.Placement(BACKWARDS, 1))
        del layers
        gc.collect()
        moe = ep.MoE(cluster, router, ep.Experts(*arrays))
        assert not moe.expert_load().any()
        assert_is_the_layer(moe([to_gpu(x)])[0], x, parts)
    freed = weakref.ref(arrays[0])
    del moe, arrays, cluster
    gc.collect()
    assert freed() is None


def test_arrays_that_are_back_in_order_bind_no_later_layer():
    router, experts, _ = parts = sample_layer(config := small_config(**SHAPE))
    x, gate_up = sample_tokens(config, 9, 0), to_gpu(experts.gate_up)
    with ep.LocalCluster(config, 1) as cluster:
        for _ in range(2):
            moe = ep.MoE(cluster, router, ep.Experts(gate_up, to_gpu(experts.down)))
            moe.rebalance(ep.Placement(BACKWARDS, 1))
            assert_is_the_layer(moe([to_gpu(x)])[0], x, parts)
            moe.rebalance(ep.Placement(range(EXPERTS), 1))
            del moe
            gc.collect()


def test_the_arrays_behind_rebalanced_views_are_not_taken_to_be_in_order():
    router, *_ = sample_layer(config := small_config(**SHAPE))
    both = part_to_gpu(samples.experts(np.random.default_rng(0), config, 2 * EXPERTS, 32))

    def half(first):
        return ep.Experts(*(one[first : first + EXPERTS] for one in (both.gate_up, both.down)))

    with ep.LocalCluster(config, 1) as cluster:
        ep.MoE(cluster, router, half(0)).rebalance(ep.Placement(BACKWARDS, 1))
        gc.collect()
        ep.MoE(cluster, router, half(EXPERTS)).rebalance(ep.Placement(BACKWARDS, 1))
        gc.collect()
        for experts in (half(0), half(EXPERTS), half(1)):
            with pytest.raises(ValueError, match="lie in another layer's 7 slots"):
                ep.MoE(cluster, router, experts)


def test_experts_whose_layer_is_gone_bind_no_later_one():
    router, experts, _ = parts = sample_layer(config := small_config(**SHAPE), {"has_bias": True})
    x, on_gpu = sample_tokens(config, 9, 0), part_to_gpu(experts)
    mixed = dataclasses.replace(on_gpu, down_bias=experts.down_bias)
    with ep.LocalCluster(config, 2) as cluster:
        tokens, backwards = [to_gpu(x)] * 2, ep.Placement(BACKWARDS, 2)
        for _ in range(2):
            moe = ep.MoE(cluster, router, on_gpu)
            assert not moe.expert_load().any()
            moe(tokens)
            del moe
            gc.collect()
        assert (
            ep.MoE(cluster.buffers[0], router, on_gpu, placement=backwards).placement == backwards
        )
        ep.MoE(cluster, router, mixed)
        gc.collect()
        moe = ep.MoE(cluster, router, mixed)
        moe.rebalance(backwards)
        assert_is_the_layer(moe(tokens)[1], x, parts)
        cluster.check()


def test_a_graph_that_outlives_its_layer_follows_a_rebalance():
    router, experts, _ = parts = sample_layer(config := small_config(**SHAPE))
    x, arrays = sample_tokens(config, 9, 0), [*map(to_gpu, (experts.gate_up, experts.down))]
    with ep.LocalCluster(config, 1) as cluster:
        moe, tokens = ep.MoE(cluster, router, ep.Experts(*arrays)), [to_gpu(x)]
        with ep.capture() as graph:
            (out,) = moe(tokens)
        del moe
        gc.collect()
        ep.MoE(cluster, router, ep.Experts(*arrays)).rebalance(ep.Placement(BACKWARDS, 1))
        graph.launch()
        assert_is_the_layer(out, x, parts)


def test_a_rebalance_spares_a_layer_on_every_other_expert():
    router, *_ = sample_layer(config := small_config(**SHAPE))
    both = part_to_gpu(samples.experts(np.random.default_rng(0), config, 2 * EXPERTS, 32))
    with ep.LocalCluster(config, 1) as cluster:
        layers = [
            ep.MoE(cluster, router, ep.Experts(both.gate_up[which], both.down[which]))
            for which in (slice(EXPERTS, None), slice(None, None, 2))
        ]
        with pytest.raises(ValueError, match="would spoil another layer"):
            layers[0].rebalance(ep.Placement(BACKWARDS, 1))


def test_a_clusters_rebalance_reports_any_ranks_error():
    router, experts, _ = sample_layer(config := small_config(**SHAPE))
    with ep.LocalCluster(config, 2) as cluster:
        moe, x = ep.MoE(cluster, router, experts), to_gpu(sample_tokens(config, 9, 0))
        moe([x, x], [to_gpu(np.full((9, 3), expert)) for expert in (0, 99)])
        with pytest.raises(ep.RoutingError):
            moe.rebalance(ep.Placement(BACKWARDS, 2))
