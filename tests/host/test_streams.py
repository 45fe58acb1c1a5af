"""The stream rule, on any mix of frameworks, and the memory that is held for it."""

import contextlib

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.runtime import timeline
from cupy_ep.runtime.devices import current_gpu
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples

from .places import (
    Recording,
    all_sevens,
    echo,
    first_expert,
    grab_free_memory,
    occupy_torch,
    settled,
    to_torch,
    tokens,
)
from .support import ClusterRanks, RoundTrip, occupy, small_config, to_gpu
from .test_arrays import OnlyInterface

PLACES = [*Recording.CAPTURERS, "torch stream", "cupy stream", "both streams"]
# Which of x, topk_idx, topk_weights, gate_up and down are PyTorch's.
MIXES = ["ttttt", "ccccc", "tttcc", "ccttc"]


def readme_layer(buffer, x, topk_idx, topk_weights, gate_up, down):
    got = buffer.dispatch(x, topk_idx, topk_weights, quantize="fp8")
    y = ep.experts.swiglu(got, gate_up, down)
    return buffer.combine(y, got.handle)


def check_readme_layer(torch, config, intermediate, place, mix, batches):
    """Its input comes late on its framework's stream, and its result is read with no wait."""
    rng, count = np.random.default_rng(0), config.max_tokens
    first = samples.batch(rng, config, [count]).of_rank(0)[:3]
    experts = samples.experts(rng, config, config.num_experts, intermediate)
    arrays = [*map(to_gpu, (*first, experts.gate_up, experts.down))]
    sources = [to_gpu(samples.values(rng, first[0].shape, "bfloat16")) for _ in range(batches)]
    with ep.LocalCluster(config, 1) as cluster, contextlib.ExitStack() as stack:
        (buffer,) = cluster.buffers
        expected = [settled(readme_layer(buffer, x, *arrays[1:])) for x in sources]
        x, *rest = (to_torch(torch, a) if f == "t" else a for a, f in zip(arrays, mix, strict=True))
        sources = [to_torch(torch, source) if mix[0] == "t" else source for source in sources]
        if place in Recording.CAPTURERS:
            with Recording(place, torch) as replay:
                out = readme_layer(buffer, x, *rest)
        if place in ("torch stream", "both streams"):
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        if place in ("cupy stream", "both streams"):
            stack.enter_context(cupy.cuda.Stream(non_blocking=True))

        for source, wanted in zip(sources, expected, strict=True):
            if mix[0] == "t":
                occupy_torch(torch, 5)
                x.copy_(source)
            else:
                occupy(5)
                x[...] = source
            if place in Recording.CAPTURERS:
                replay()
            else:
                out = readme_layer(buffer, x, *rest)
            compare.same_bits(out.get(), wanted)
        buffer.check()


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("place", PLACES)
def test_the_readmes_layer_gives_the_same_bits_anywhere(torch, place, mix):
    check_readme_layer(torch, small_config(), 16, place, mix, batches=2)


@pytest.mark.gpu
def test_a_large_layer_on_pytorchs_side_stream(torch):
    config = small_config(hidden=2048, max_tokens=4096)
    check_readme_layer(torch, config, 2048, "torch stream", "ttttt", batches=20)


def test_pytorch_follows_a_call_that_met_its_tensors(alone, torch):
    x, ids = to_gpu(tokens(0)), first_expert()
    out = to_torch(torch, cupy.zeros_like(x))
    echo(alone, x, ids)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        occupy(50)
        got = alone.dispatch(x, ids)
        alone.combine(got.x, got.handle, out=out)
    compare.same_bits(settled(out.clone()), tokens(0))


def test_cupys_own_work_on_a_result_or_a_handle_is_ordered(alone, torch):
    x, ids = (to_torch(torch, array) for array in (to_gpu(tokens(0)), first_expert()))
    got = alone.empty_dispatched(allocator=cupy.zeros)
    y, saved = to_torch(torch, alone.dispatch(x, ids).x), cupy.zeros_like(got.handle.array)
    alone.check()
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy_torch(torch, 50)
        alone.dispatch(x, ids, out=got)
        compare.same_bits(got.x[:8].get(), tokens(0))
        occupy(50)
        saved[...] = got.handle.array
        compare.same_bits(settled(alone.combine(y, ep.Handle(saved, got.handle.facts))), tokens(0))


def test_replays_and_waits_are_ordered_with_a_stream_that_an_array_names(alone):
    source, ids = to_gpu(tokens(0)), first_expert()
    x, out, own = (
        cupy.zeros_like(source),
        cupy.zeros_like(source),
        cupy.cuda.Stream(non_blocking=True),
    )
    with own:
        named_x, named_out = OnlyInterface(x), OnlyInterface(out)
    with ep.capture() as graph:
        got = alone.dispatch(named_x, ids)
    alone.check()
    with own:
        occupy(50)
        x[...] = source
    graph.launch()
    pending = alone.start_combine(got.x, got.handle, out=named_out)
    occupy(50)
    pending.wait()
    compare.same_bits(out.get(own), tokens(0))


@pytest.mark.simulator
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_view_of_a_large_workspace_does_not_make_the_host_wait(alone, on_side_stream):
    ids, workspace = first_expert(), cupy.empty((600_000, 256), "bfloat16")
    options = {"stream": cupy.cuda.Stream(non_blocking=True)} if on_side_stream else {}
    echo(alone, workspace[:8], ids)
    occupy(1000)
    (done := cupy.cuda.Event()).record()
    echo(alone, workspace[:8], ids, **options)
    assert not done.done


@pytest.mark.parametrize("hazard", ["read after write", "write after read"])
def test_calls_on_two_buffers_and_streams_are_ordered_by_their_arrays(alone, hazard):
    slow, fast = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    ids, shared = first_expert(), to_gpu(tokens(0))
    with ep.LocalCluster(alone.config, 1) as cluster:
        (other,) = cluster.buffers
        echo(other, shared, ids)
        got = alone.dispatch(to_gpu(tokens(1)), ids)
        alone.check()
        with slow:
            occupy(50)
        if hazard == "read after write":
            alone.combine(got.x, got.handle, out=shared, stream=slow)
            compare.same_bits(echo(other, shared[:], ids, stream=fast).get(fast), tokens(1))
        else:
            out = echo(other, shared[:], ids, stream=slow)
            alone.combine(got.x, got.handle, out=shared, stream=fast)
            fast.synchronize()
            compare.same_bits(settled(out), tokens(0))


@pytest.mark.simulator
def test_calls_that_share_nothing_do_not_wait_for_each_other(alone):
    x, ids = to_gpu(tokens(0)), first_expert()
    with ep.LocalCluster(alone.config, 1) as cluster:
        with cupy.cuda.Stream(non_blocking=True) as slow:
            occupy(2000)
            echo(alone, x, ids)
            (done := cupy.cuda.Event()).record(slow)
        with cupy.cuda.Stream(non_blocking=True):
            compare.same_bits(echo(cluster.buffers[0], x, ids).get(), tokens(0))
        assert not done.done


@pytest.mark.gpu
def test_a_fast_host_runs_under_a_pool_limit():
    config = small_config(hidden=2048, max_tokens=4096)
    pool, ids = cupy.get_default_memory_pool(), to_gpu(np.array([[0, 1]] * 4096))
    x, halves = cupy.ones((4096, 2048), "bfloat16"), cupy.full((4096, 2), 0.5, "float32")
    with ep.LocalCluster(config, 1) as cluster:
        (buffer,) = cluster.buffers
        pool.set_limit(size=1 << 30)
        try:
            for _ in range(61):
                got = buffer.dispatch(x, ids, halves)
                occupy(10)
                x = buffer.combine(got.x.copy(), got.handle)
        finally:
            pool.set_limit(size=0)
    assert got.x.nbytes == 32 << 20
    assert (x.get() == 1).all()


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_the_memory_held_for_the_gpu_has_a_bound(alone, monkeypatch, on_side_stream):
    monkeypatch.setattr(timeline, "MOST_HELD_BYTES", 1 << 20)
    pool, ids = cupy.get_default_memory_pool(), first_expert(128)
    options = {"stream": cupy.cuda.Stream(non_blocking=True)} if on_side_stream else {}
    x = echo(alone, to_gpu(tokens(0, 128)), ids)
    most = before = pool.used_bytes()
    occupy(200)
    for _ in range(40):  # Whose arrays come to 10 MiB.
        x = echo(alone, x, ids, **options)
        most = max(most, pool.used_bytes())
    assert most - before < 2 << 20
    compare.same_bits(x.get(), tokens(0, 128))


def test_an_input_dropped_behind_a_slow_producer(alone):
    side, work = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    source, ids = to_gpu(tokens(0)), first_expert()
    echo(alone, source, ids)  # Loads the kernels, which would wait for the producer.
    grab_free_memory(side)
    with work:
        occupy(200)
    with side:
        occupy(20)
        x = source.copy()
        out = echo(alone, x, ids, stream=work)
        del x
    strangers = grab_free_memory(side)
    assert all_sevens(strangers)
    compare.same_bits(out.get(), tokens(0))


def test_calls_on_different_streams_stay_in_order(alone):
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    x, ids = to_gpu(tokens(0)), first_expert()
    got = alone.dispatch(x, ids)
    with ep.capture() as graph:
        replayed = alone.combine(got.x, got.handle)
    for seed, finish in ((1, lambda: alone.combine(got.x, got.handle)), (2, graph.launch)):
        x.set(tokens(seed))
        cupy.cuda.Device().synchronize()
        with first:
            occupy(20)
            alone.dispatch(x, ids, out=got, stream=first.ptr)
        with second:
            out = finish()
            compare.same_bits((replayed if out is None else out).get(), tokens(seed))


def test_ranks_on_their_own_streams_beside_a_neighbour_that_holds_sms():
    with ClusterRanks(small_config(), 2, "concurrent") as ranks:
        trip = RoundTrip(ranks, [128, 128]).load().run()
        occupy(0)
        trip.load()
        cupy.cuda.Device().synchronize()
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]

        def neighbour(rank):
            with streams[2 + rank]:
                occupy(20, blocks=min(20, current_gpu().sms // 4))

        def exchange(rank):
            buffer, got = ranks.buffers[rank], trip.got[rank]
            buffer.dispatch(*trip.inputs.of_rank(rank)[:3], out=got, stream=streams[rank])
            buffer.combine(trip.y[rank], got.handle, out=trip.out[rank], stream=streams[rank])

        neighbour(0), exchange(0), exchange(1), neighbour(1)
        ranks.check()
        trip.verify()
