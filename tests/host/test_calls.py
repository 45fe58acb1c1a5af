"""The options of dispatch and combine, and what they refuse."""

import dataclasses

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples

from .support import ClusterRanks, RoundTrip, fetch, handles, poison, small_config, to_gpu


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("layout", samples.LAYOUTS)
@pytest.mark.parametrize("kind", ["ragged", "none"])
def test_sync_sizes_the_result_exactly(ranks, rng, layout, kind):
    batch = samples.batch(rng, ranks.config, [9, 20], kind)
    got = ranks.dispatch(*batch.map(to_gpu)[:3], layout=layout, sync=True)
    expected = batch.reference_dispatch(ranks.config, layout=layout)
    if layout != "batched":
        needed = [int(own.num_rows[0]) for own in expected]
        expected = batch.reference_dispatch(ranks.config, layout=layout, capacity=needed)
    compare.dispatches([fetch(own) for own in got], expected)

    y = [samples.expert_outputs(rng, ranks.config, own) for own in expected]
    out = ranks.combine([to_gpu(own) for own in y], handles(got))
    compare.combines(
        [own.get() for own in out], reference.combine(ranks.config, y, handles(expected))
    )
    ranks.check()


def test_handles_of_many_layers_repeat_their_routing(ranks, rng):
    layers = []
    for layout in samples.LAYOUTS * 2:
        batch = samples.batch(rng, ranks.config, [9, 20], "ragged", live=True)
        on_gpu = batch.map(to_gpu)
        got = ranks.dispatch(*on_gpu[:3], num_tokens=on_gpu.num_tokens, layout=layout)
        layers.append((batch, layout, handles(got)))
    for batch, layout, kept in reversed(layers):
        gradient = batch._replace(x=[samples.values(rng, x.shape, x.dtype) for x in batch.x])
        got = ranks.dispatch(gradient.map(to_gpu).x, handle=kept)
        expected = gradient.reference_dispatch(ranks.config, layout=layout)
        compare.dispatches([fetch(own) for own in got], expected)


def test_exact_combine_takes_weights_and_biases(rng):
    config = small_config(reduction="exact")
    with ClusterRanks(config, 2) as ranks:
        trip = RoundTrip(ranks, [9, 20]).load("ragged").dispatch()
        weights = [rng.random((n, 2), np.float32) for n in trip.tokens]
        bias = [tuple(samples.values(rng, (2, n, 256), config.dtype)) for n in trip.tokens]
        out = ranks.combine(
            trip.y,
            handles(trip.got),
            topk_weights=[to_gpu(own) for own in weights],
            bias=[tuple(map(to_gpu, pair)) for pair in bias],
        )
    kept = handles(trip.expected)
    expected = reference.combine(config, trip.host_y, kept, topk_weights=weights, bias=bias)
    compare.combines([own.get() for own in out], expected)


def test_subnormal_sums_are_not_flushed(alone):
    y = np.full((1, 256), 1e-39, "bfloat16")
    got = alone.dispatch(to_gpu(y), to_gpu(np.array([[0, -1]])))
    compare.same_bits(alone.combine(got.x, got.handle).get(), y)


@pytest.mark.gpu
def test_offsets_past_32_bits(rng):
    if cupy.cuda.runtime.memGetInfo()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    config = small_config(num_experts=16, top_k=8, hidden=16384, max_tokens=10240)
    x = [
        to_gpu(rng.integers(0x3C00, 0x4000, (10240, 16384), np.uint16).view("bfloat16"))
        for _ in range(2)
    ]
    ids = to_gpu(samples.routing(rng, config, 10240, "first experts"))
    with ep.LocalCluster(config, 2) as cluster:
        got = cluster.dispatch(x, [ids, ids], capacity=[None, 0])
        out = cluster.combine([own.x for own in got], handles(got))
        cluster.check()
    assert got[0].x.nbytes > 2**32
    assert got[0].num_rows.get() == len(got[0].x)
    compare.same_bits(got[0].x[-1].get(), x[1][-1].get())
    compare.same_bits(out[1][-3:].get(), x[1][-3:].get() * np.array(8, "bfloat16"))


@pytest.mark.gpu
def test_the_largest_counts_of_ranks_and_experts():
    with ClusterRanks(
        small_config(num_experts=4096, top_k=32, hidden=8, max_tokens=2), 256
    ) as ranks:
        RoundTrip(ranks, [rank % 3 for rank in range(256)]).load("ragged").run().verify()


def test_nbytes_is_what_is_allocated():
    pool = cupy.get_default_memory_pool()
    before = pool.used_bytes()
    with ep.LocalCluster(small_config(), 1) as cluster:
        assert cluster.buffers[0].nbytes == small_config().buffer_bytes(1)
        assert 0 <= pool.used_bytes() - before - cluster.buffers[0].nbytes < 512
    assert pool.used_bytes() == before


def test_a_buffer_that_does_not_fit_says_what_to_change():
    with pytest.raises(ep.Error, match=r"no room for 64 x \d+ MiB.*lower max_buffer_bytes"):
        ep.LocalCluster(ep.Config(64, 8, 32768, 65536, max_buffer_bytes=1 << 40), 64)


def test_two_micro_batches_overlap_on_two_buffers(ranks):
    def start(trip):
        arguments = zip(trip.ranks.buffers, *trip.inputs[:3], trip.got, strict=True)
        return [buffer.start_dispatch(*inputs, out=got) for buffer, *inputs, got in arguments]

    with ClusterRanks(ranks.config, 2) as others:
        a, b = RoundTrip(ranks, [8, 8], 1).load(), RoundTrip(others, [8, 8], 2).load()
        started_a, started_b = start(a), start(b)
        with pytest.raises(ep.Error, match="not waited for"):
            start(a)
        assert [pending.wait() for pending in started_b + started_a] == b.got + a.got
        assert started_a[0].wait() is a.got[0]
        for trip in (a, b):
            arguments = zip(trip.ranks.buffers, trip.y, handles(trip.got), trip.out, strict=True)
            for pending in [own.start_combine(y, h, out=out) for own, y, h, out in arguments]:
                pending.wait()
            trip.verify()


def test_y_may_be_reused_before_a_started_combine_is_waited_for(ranks):
    trip = RoundTrip(ranks, [8, 8], layout="rank").load().dispatch()
    arguments = zip(ranks.buffers, trip.y, handles(trip.got), trip.out, strict=True)
    started = [own.start_combine(y, handle, out=out) for own, y, handle, out in arguments]
    for y in trip.y:
        poison(y)
    for pending in started:
        pending.wait()
    trip.verify()


def refused_calls(buffer, other):
    x, ids = cupy.zeros((8, 256), "bfloat16"), cupy.zeros((8, 2), "int32")
    weights = cupy.zeros((8, 2), "float32")
    got, dispatch, combine = buffer.dispatch(x, ids), buffer.dispatch, buffer.combine
    many = cupy.zeros((129, 256), "bfloat16")
    fp8 = cupy.zeros((8, 256), "uint8")
    return [
        (TypeError, "x must be on the GPU", lambda: dispatch(np.zeros((8, 256), "f"), ids)),
        (TypeError, "x must be a GPU array", lambda: dispatch([1.0], ids)),
        (TypeError, "x must have dtype bfloat16", lambda: dispatch(x.view("float16"), ids)),
        (TypeError, "needs scales=", lambda: dispatch(fp8, ids)),
        (ValueError, r"x must have shape \[any, 256\]", lambda: dispatch(x[:, :128], ids)),
        (ValueError, "at most max_tokens=128 rows, got 129", lambda: dispatch(many, ids)),
        (ValueError, r"topk_idx must have shape \[8, 2\]", lambda: dispatch(x, ids[:7])),
        (TypeError, "topk_weights must have dtype float32", lambda: dispatch(x, ids, ids)),
        (TypeError, "needs topk_idx or handle", lambda: dispatch(x)),
        (TypeError, "num_tokens must be a GPU array", lambda: dispatch(x, ids, num_tokens=4)),
        (TypeError, "stream must be", lambda: dispatch(x, ids, stream="main")),
        (ValueError, "must be None with handle", lambda: dispatch(x, ids, handle=got.handle)),
        (ValueError, "the handle's 8 rows", lambda: dispatch(x[:4], handle=got.handle)),
        (ValueError, "layout must be 'expert'", lambda: dispatch(x, ids, layout="rank", out=got)),
        (ValueError, "this call's format", lambda: dispatch(x, ids, quantize="fp8", out=got)),
        (ValueError, "must not overlap", lambda: dispatch(got.x[:8], ids, out=got)),
        (ValueError, "out must be None with sync", lambda: dispatch(x, ids, sync=True, out=got)),
        (
            ValueError,
            "out.x must have shape",
            lambda: dispatch(x, ids, out=dataclasses.replace(got, x=many)),
        ),
        (ValueError, "from this buffer", lambda: other.combine(got.x, got.handle)),
        (TypeError, "handle must be", lambda: combine(got.x, got)),
        (ValueError, "still empty", lambda: combine(got.x, buffer.empty_dispatched().handle)),
        (ValueError, "y must have shape", lambda: combine(got.x[:9], got.handle)),
        (ValueError, "reduction='exact'", lambda: combine(got.x, got.handle, topk_weights=weights)),
        (ValueError, "bias must have shape", lambda: combine(got.x, got.handle, bias=x[0])),
        (ValueError, "must be contiguous", lambda: combine(got.x, got.handle, out=many[:16:2])),
        (ValueError, "must not overlap", lambda: combine(got.x, got.handle, out=got.x[:8])),
    ]


def test_bad_arguments_are_named_and_leave_the_buffer_usable():
    with ClusterRanks(small_config(), 1) as ranks, ClusterRanks(small_config(), 1) as others:
        for error, message, call in refused_calls(ranks.buffers[0], others.buffers[0]):
            with pytest.raises(error, match=message):
                call()
        RoundTrip(ranks, [8]).load().run().verify()


def test_one_ranks_bad_argument_sends_nothing_on_any(ranks):
    trip = RoundTrip(ranks, [8, 8])
    x, ids = trip.inputs[:2]
    with pytest.raises(ValueError, match="topk_idx must have shape"):
        ranks.dispatch(x, [ids[0], ids[1][:3]])
    with pytest.raises(ValueError, match="x must have 2 entries"):
        ranks.dispatch(x[:1], ids)
    with pytest.raises(TypeError, match="x must be a list"):
        ranks.dispatch(x[0], ids)
    trip.load().run().verify()


def test_a_closed_buffer_refuses_calls_and_replays(ranks):
    trip = RoundTrip(ranks, [8, 8])
    with ep.capture() as graph:
        trip.run()
    for buffer in ranks.buffers * 2:
        buffer.close()
    for call in (trip.dispatch, trip.combine, ranks.check, graph.launch):
        with pytest.raises(ep.Error, match="closed"):
            call()


def test_a_missing_peer_times_out_and_cuda_lives_on():
    with ClusterRanks(small_config(timeout=0.2), 2) as ranks:
        x, ids = RoundTrip(ranks, [8, 8]).inputs.of_rank(0)[:2]
        ranks.buffers[0].dispatch(x, ids)
        for call in (ranks.check, lambda: ranks.buffers[0].dispatch(x, ids)):
            with pytest.raises(ep.PeerTimeoutError, match="rank 1 did not reach call 1") as caught:
                call()
            assert caught.value.ranks == [1]
    with ClusterRanks(small_config(), 2) as ranks:
        RoundTrip(ranks, [8, 8]).load().run().verify()
