"""Lifetimes and order: under capture, across streams, and beside other kernels."""

import gc
import time

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.runtime.devices import current_gpu
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples

from .support import ClusterRanks, RoundTrip, occupy, small_config, to_gpu


def tokens(seed):
    return samples.values(np.random.default_rng(seed), (8, 256), "bfloat16")


def first_expert():
    return to_gpu(np.array([[0, -1]] * 8))


def echo(buffer, x, ids, **options):
    """Each token through one expert that does nothing. The dispatch's result is dropped."""
    got = buffer.dispatch(x, ids, **options)
    return buffer.combine(got.x, got.handle, **options)


def grab_free_memory(stream):
    """Arrays of sevens, on whatever the stream's pool has to give."""
    gc.collect()
    with stream:
        return [cupy.full(1 << size, 7, "uint8") for size in range(18, 8, -1) for _ in range(8)]


def all_sevens(arrays):
    cupy.cuda.Device().synchronize()
    return all((array.get() == 7).all() for array in arrays)


def test_capture_keeps_what_was_allocated_or_imported_in_it(alone):
    stream, x, ids = cupy.cuda.Stream(), to_gpu(tokens(0)), first_expert()
    with ep.capture(stream) as graph:
        out = echo(alone, x.copy(), ids)
    del ids
    strangers = grab_free_memory(stream) + grab_free_memory(cupy.cuda.Stream.null)
    x.set(tokens(1))
    graph.launch()
    compare.same_bits(out.get(), tokens(1))
    assert all_sevens(strangers)


def test_cupys_own_capture_needs_no_warm_up_and_keeps_our_arrays():
    stream, x, ids = cupy.cuda.Stream(), to_gpu(tokens(0)), first_expert()
    # A shape of its own, so that the kernels are loaded during the capture.
    with ep.LocalCluster(small_config(max_tokens=77), 1) as cluster, stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        out = echo(cluster.buffers[0], x, ids)
        graph = stream.end_capture()
        strangers = grab_free_memory(stream)
        for seed in range(3):
            x.set(tokens(seed))
            graph.launch()
            compare.same_bits(out.get(), tokens(seed))
    assert all_sevens(strangers)


def test_a_dropped_graph_gives_its_memory_back(alone):
    pool, x, ids = cupy.get_default_memory_pool(), to_gpu(tokens(0)), first_expert()
    before = pool.used_bytes()
    with ep.capture() as graph:
        echo(alone, x, ids)
    graph.launch()
    alone.check()
    assert pool.used_bytes() > before
    del graph
    deadline = time.monotonic() + 5
    while pool.used_bytes() > before and time.monotonic() < deadline:
        alone.check()
    assert pool.used_bytes() <= before


def test_what_waits_for_the_gpu_is_refused_in_a_capture_that_survives(alone):
    x, ids = to_gpu(tokens(0)), first_expert()
    with ep.capture() as graph:
        for call in (alone.check, lambda: alone.dispatch(x, ids, sync=True)):
            with pytest.raises(ep.Error, match="cannot be part of a capture"):
                call()
        with pytest.raises(ep.Error, match="inside another"), ep.capture():
            pass
        with pytest.raises(ep.Error, match="has not ended"):
            graph.launch()
        out = echo(alone, x, ids)
    graph.launch()
    compare.same_bits(out.get(), tokens(0))


def test_a_failed_capture_leaves_the_buffer_usable(alone):
    x, ids = to_gpu(tokens(0)), first_expert()
    with pytest.raises(KeyError), ep.capture():
        alone.start_dispatch(x, ids)
        raise KeyError
    compare.same_bits(echo(alone, x, ids).get(), tokens(0))


def test_a_replay_is_refused_between_an_eager_start_and_its_wait(alone):
    x, ids = to_gpu(tokens(0)), first_expert()
    with ep.capture() as graph:
        got = alone.start_dispatch(x, ids).wait()
        out = alone.start_combine(got.x, got.handle).wait()
    pending = alone.start_dispatch(x, ids)
    with pytest.raises(ep.Error, match="not waited for"):
        graph.launch()
    pending.wait()
    graph.launch()
    compare.same_bits(out.get(), tokens(0))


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
