import dataclasses

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.plan.formats import Rows
from cupy_ep.plan.kernels import Overlap
from cupy_ep.runtime.libraries import cupy
from cupy_ep.runtime.programs import Program
from tests import compare, samples

from .support import occupy, poison, small_config, to_gpu

SHAPE = {"num_experts": 7, "top_k": 3, "hidden": 144, "max_tokens": 40}
FP8 = {"is_fp8": True}


def sample_layer(config, traits=None, shared=None, seed=0):
    rng = np.random.default_rng(seed)
    weight = samples.on_grid(rng, (config.num_experts, config.hidden), 2**-5, config.dtype)
    experts = samples.experts(rng, config, config.num_experts, 32, **traits or {})
    shared = None if shared is None else samples.experts(rng, config, 1, 48, **shared)
    return ep.Router(weight, config.top_k), experts, shared


def sample_tokens(config, count, seed):
    shape = count, config.hidden
    return samples.on_grid(np.random.default_rng(seed), shape, 2**-2, config.dtype)


def in_pieces(buffer, parts, pieces, **options):
    """A layer whose scratch is too small for fewer."""
    moe = ep.MoE(buffer, *parts, **options)
    while moe.pieces < pieces:
        bound = moe.scratch_bytes - 1
        moe = ep.MoE(buffer, *parts, max_scratch_bytes=bound, **options)
        assert moe.scratch_bytes <= bound
    return moe


def assert_is_the_layer(out, x, parts, **routing):
    is_fp8 = any(part and part.down_scales is not None for part in parts[1:])
    compare.rows_are_near(out.get(), reference.moe(x, *parts, **routing), is_fp8)


@pytest.mark.parametrize(
    "tokens, changes, traits, shared, window, pieces",
    [
        ([40], {}, {}, None, None, 1),
        ([9, 0, 40], {}, FP8, FP8, None, 1),
        ([40, 3], {"dtype": "float16"}, {"has_bias": True, "limit": 1.0}, {}, 8, 1),
        ([40, 0, 17], {}, FP8, {}, 6, 3),
        ([5, 40, 2], {"ranks_per_node": 2, "forward": True}, {}, None, None, 2),
        ([30, 7], {"reduction": "exact", "on_timeout": "mask"}, {}, {}, None, 2),
    ],
)
@pytest.mark.parametrize("schedule", ["lockstep", "concurrent"])
def test_replays_and_eager_calls_give_the_layer(
    schedule, tokens, changes, traits, shared, window, pieces
):
    config = small_config(**SHAPE, **changes)
    config = samples.with_window(config, len(tokens), window) if window else config
    parts = sample_layer(config, traits, shared)
    with ep.LocalCluster(config, len(tokens), schedule=schedule) as cluster:
        moe = in_pieces(cluster, parts, pieces)
        x = [cupy.empty((count, config.hidden), config.dtype) for count in tokens]
        with ep.capture() as graph:
            out = moe(x)
        for step in range(2):
            on_host = [sample_tokens(config, n, (step, rank)) for rank, n in enumerate(tokens)]
            for array, values, result in zip(x, on_host, out, strict=True):
                array.set(values)
                poison(result)
            graph.launch()
            for result, values in zip(out, on_host, strict=True):
                assert_is_the_layer(result, values, parts)
        compare.combines([one.get() for one in moe(x)], [one.get() for one in out])
        cluster.check()


@pytest.mark.parametrize("pieces", [1, 3])
def test_no_token_is_dropped_if_all_choose_one_rank(pieces, monkeypatch):
    monkeypatch.setattr("cupy_ep.plan.experts.CLAIM_ABOVE_ROWS", 0)
    config = small_config(**SHAPE)
    parts, x = sample_layer(config), [sample_tokens(config, 40, rank) for rank in range(2)]
    ids = np.tile([2, 0, 1], (40, 1))
    with ep.LocalCluster(config, 2) as cluster:
        out = in_pieces(cluster, parts, pieces)([*map(to_gpu, x)], [to_gpu(ids)] * 2)
        for result, values in zip(out, x, strict=True):
            assert_is_the_layer(result, values, parts, topk_idx=ids)
        cluster.check()


def test_arrivals_that_x_has_no_room_for_are_not_written(monkeypatch):
    """Only a header that has gone wrong could announce them."""
    monkeypatch.setattr("cupy_ep.plan.moe.Rows", lambda *fields: Rows(*fields)._replace(shape=(3,)))
    config = small_config(**SHAPE)
    parts, x = sample_layer(config), sample_tokens(config, 40, 0)
    with ep.LocalCluster(config, 1) as cluster:
        moe = ep.MoE(cluster.buffers[0], *parts)
        poison(scratch := cluster.buffers[0]._endpoint.scratch)
        assert_is_the_layer(moe(to_gpu(x))[:3], x[:3], parts)
        written = scratch.get().tobytes()
        assert [token.tobytes() in written for token in x] == [True] * 3 + [False] * 37


def test_given_routing_and_a_count_on_the_gpu():
    config, rng = small_config(**SHAPE), np.random.default_rng(0)
    parts, x = sample_layer(config, shared={}), sample_tokens(config, 38, 0)
    ids, weights = rng.integers(-1, 7, (38, 3)), rng.random((38, 3), "float32")
    with ep.LocalCluster(config, 1) as cluster:
        moe, live = in_pieces(cluster.buffers[0], parts, 3), to_gpu(np.zeros(1, "int32"))
        inputs = [*map(to_gpu, (x, ids, weights))]
        with ep.capture() as graph:
            out = moe(*inputs, num_tokens=live)
        for count in (38, 17, 0):
            live.set(np.array([count], "int32"))
            graph.launch()
            routing = {"topk_idx": ids[:count], "topk_weights": weights[:count]}
            assert_is_the_layer(out[:count], x[:count], parts, **routing)
            assert not out.get()[count:].any()
            cluster.check()
        live.set(np.array([39], "int32"))
        graph.launch()
        with pytest.raises(ep.RoutingError, match="39"):
            cluster.check()


@pytest.mark.parametrize("replies", [None, "fp8"])
def test_an_exact_reduction_has_the_same_bits_on_any_number_of_ranks(replies):
    config = small_config(**SHAPE, reduction="exact")
    parts, x = sample_layer(config, FP8, FP8), sample_tokens(config, 36, 0)
    results = []
    for size in (1, 3):
        with ep.LocalCluster(config, size) as cluster:
            out = in_pieces(cluster, parts, size, combine_quantize=replies)(
                [*map(to_gpu, np.split(x, size))]
            )
            results.append(np.concatenate([one.get() for one in out]))
    compare.combines(results[:1], results[1:])
    compare.rows_are_near(results[0], reference.moe(x, *parts, combine_quantize=replies), True)


def test_layers_share_a_scratch_that_grows_under_their_graphs():
    config = small_config(**SHAPE)
    small, large = sample_layer(config), sample_layer(config, shared={}, seed=1)
    x = sample_tokens(config, 11, 0)
    with ep.LocalCluster(config, 1) as cluster:
        (buffer,) = cluster.buffers
        first, tokens = ep.MoE(buffer, *small), to_gpu(x)
        with ep.capture() as graph:
            replayed = first(tokens)
        second, third = ep.MoE(buffer, *large), ep.MoE(buffer, *small)
        assert buffer._endpoint.scratch.nbytes == second.scratch_bytes > third.scratch_bytes
        bystander = cupy.zeros(first.scratch_bytes, "uint8")
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        cluster.check()
        results = [
            moe(tokens, stream=one) for moe, one in zip((second, third), streams, strict=True)
        ]
        graph.launch()
        cluster.check()
        for out, parts in zip((*results, replayed), (large, small, small), strict=True):
            assert_is_the_layer(out, x, parts)
        assert not bystander.get().any()


def test_a_dropped_layer_lives_until_its_call_has_run(monkeypatch):
    monkeypatch.setattr("cupy_ep.runtime.bindings.ALWAYS_HELD_BYTES", 1024)
    config = small_config(**SHAPE)
    parts, x = sample_layer(config), sample_tokens(config, 11, 0)
    with ep.LocalCluster(config, 1) as cluster:
        tokens, out = to_gpu(x), cupy.empty(x.shape, x.dtype)
        moe = ep.MoE(cluster.buffers[0], *parts)
        with cupy.cuda.Stream(non_blocking=True):
            occupy(50)
            moe(tokens, out=out)
        del moe
        heirs = [cupy.zeros(one.shape, one.dtype) for one in (parts[1].gate_up, parts[1].down)]
        cupy.cuda.get_current_stream().synchronize()
        cluster.check()
        assert_is_the_layer(out, x, parts)
        assert not any(one.get().any() for one in heirs)


def test_a_weight_that_outgrows_the_scratch_is_refused():
    config = small_config(**SHAPE)
    with ep.LocalCluster(config, 1) as cluster:
        router, experts, _ = sample_layer(config)
        moe = ep.MoE(cluster.buffers[0], ep.Router(router.weight.astype("float32"), 3), experts)
        moe._weights[0] = to_gpu(router.weight)  # As PyTorch's model.bfloat16() does to a tensor.
        with pytest.raises(ValueError, match="changed its shape or dtype"):
            moe(to_gpu(sample_tokens(config, 40, 0)))


def overlapping_rank(group):
    config = samples.with_window(small_config(**SHAPE), group.size, 8)
    parts, overlaps, load = sample_layer(config, FP8, {}), [], Program.load

    def count_overlaps(program):
        overlaps.append(sum(isinstance(one, Overlap) for one in program.plan.launches))
        load(program)

    with ep.Buffer(group, config) as buffer, pytest.MonkeyPatch.context() as patch:
        own = slice(buffer.local_experts.start, buffer.local_experts.stop)
        stacks = {name: one[own] for name, one in vars(parts[1]).items() if one is not None}
        moe = in_pieces(buffer, (parts[0], ep.Experts(**stacks), parts[2]), 3)
        patch.setattr(Program, "load", count_overlaps)
        for counts in ((40, 33), (2, 40)):
            x = sample_tokens(config, counts[group.rank], group.rank)
            tokens = to_gpu(x)
            with ep.capture() as graph:
                out = moe(tokens)
            graph.launch()
            assert_is_the_layer(out, x, parts)
            assert_is_the_layer(moe(tokens), x, parts)
        buffer.check()
    return sorted(set(overlaps))


def test_processes_overlap_pieces_whether_or_not_their_peers_do(spawn):
    assert spawn(overlapping_rank, 2) == [[0, 5], [5]]


def test_ranks_that_cut_different_pieces_are_told():
    config = small_config(**SHAPE)
    parts, x = sample_layer(config), to_gpu(sample_tokens(config, 3, 0))
    cluster = ep.LocalCluster(config, 2)
    layers = [
        in_pieces(buffer, parts, n) for buffer, n in zip(cluster.buffers, (1, 2), strict=True)
    ]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in layers]
    outs = [cupy.empty_like(x) for _ in layers]
    cluster.check()
    for moe, out, stream in zip(layers, outs, streams, strict=True):
        with stream:
            moe(x, out=out)
    with pytest.raises(ep.ConfigMismatchError):
        cluster.check()


def test_bad_arguments_are_named():
    config = small_config(**SHAPE)
    router, experts, _ = sample_layer(config)
    few = ep.Experts(experts.gate_up[:2], experts.down[:2])
    with ep.LocalCluster(config, 2) as cluster:
        buffer = cluster.buffers[0]
        for words, arguments in (
            (r"experts.down must have shape \[4, 144, any\]", (buffer, router, few)),
            ("experts must be all 7 for a LocalCluster", (cluster, router, few)),
            (r"shared.down must have shape \[1, 144, any\]", (buffer, router, experts, few)),
            (
                "top_k must be the buffer's, 3",
                (buffer, dataclasses.replace(router, top_k=2), experts),
            ),
            (
                r"weight must have shape \[7, 144\]",
                (buffer, ep.Router(router.weight[:, :72], 3), experts),
            ),
            (
                "experts must be all 5 of the router's",
                (buffer, ep.Router(router.weight[:5], 3), experts),
            ),
            (
                "at most the buffer's 7 experts, got 14",
                (buffer, ep.Router(np.tile(router.weight, (2, 1)), 3), experts),
            ),
        ):
            with pytest.raises(ValueError, match=words):
                ep.MoE(*arguments)
        with pytest.raises(ValueError, match=r"max_scratch_bytes must be at least \d+, got 9"):
            ep.MoE(buffer, router, experts, max_scratch_bytes=9)
        moe, x = ep.MoE(buffer, router, experts), to_gpu(sample_tokens(config, 41, 0))
        with pytest.raises(ValueError, match="at most max_tokens=40 rows"):
            moe(x)
        with pytest.raises(ValueError, match="must not overlap"):
            moe(x[:4], out=x[:4])
        whole, tokens = ep.MoE(cluster, router, experts), [x[:4], x[4:8]]
        with pytest.raises(ValueError, match="must not overlap another rank's"):
            whole(tokens, out=[x[8:12], x[10:14]])
        wanted = [out.get() for out in whole(tokens)]
        compare.same_bits(
            np.stack([out.get() for out in whole(tokens, out=tokens[::-1])]), np.stack(wanted)
        )
        with pytest.raises(TypeError, match="topk_weights must come with topk_idx"):
            moe(x[:4], None, cupy.empty((4, 3), "float32"))
    with pytest.raises(ep.Error, match="closed"):
        moe(x[:4])
    with pytest.raises(TypeError, match="dtype must be bfloat16 or float16"):
        ep.MoE(ep.LocalCluster(small_config(**SHAPE, dtype="float32"), 1), router, experts)
