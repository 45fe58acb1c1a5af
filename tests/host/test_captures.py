"""Graphs, whoever captures them: their memory, what they refuse, and what they leave unchanged."""

import time
import weakref

import pytest

import cupy_ep as ep
from cupy_ep.runtime.devices import current_gpu
from cupy_ep.runtime.libraries import cupy
from cupy_ep.runtime.streams import new_event
from tests import compare

from .places import (
    Recording,
    all_sevens,
    echo,
    first_expert,
    grab_free_memory,
    in_a_new_thread,
    settled,
    to_torch,
    tokens,
)
from .support import small_config, to_gpu

every_capturer = pytest.mark.parametrize("capturer", Recording.CAPTURERS)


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


def tokens_with_an_unsafe_release(releases):
    """Like an allocator that frees to the driver, it makes a call that strict captures forbid."""
    x, event = to_gpu(tokens(0)), new_event(cupy.cuda.Stream.null)
    weakref.finalize(x, lambda: releases.append(event.done))
    return x


@every_capturer
def test_releasing_a_dropped_graphs_arrays_does_not_end_the_next_capture(alone, torch, capturer):
    x, ids, releases = to_gpu(tokens(1)), first_expert(), []
    doomed = tokens_with_an_unsafe_release(releases)
    with ep.capture() as graph:
        echo(alone, doomed, ids)
    del doomed, graph
    assert not releases
    # CUDA reports a graph's end from a thread of its own.
    deadline = time.monotonic() + 5
    while not releases and time.monotonic() < deadline:
        with Recording(capturer, torch) as replay:
            out = echo(alone, x, ids)
    assert releases
    replay()
    compare.same_bits(settled(out), tokens(1))


@every_capturer
def test_a_graph_may_be_dropped_during_a_capture(alone, torch, capturer):
    x, ids = to_gpu(tokens(1)), first_expert()
    with ep.capture() as graph:
        echo(alone, x, ids)
    graph.launch()
    alone.check()
    with Recording(capturer, torch) as replay:
        del graph
        out = echo(alone, x, ids)
    replay()
    compare.same_bits(settled(out), tokens(1))


@every_capturer
def test_releasing_a_finished_calls_arrays_does_not_end_another_threads_capture(
    alone, torch, capturer
):
    x, ids, releases = to_gpu(tokens(1)), first_expert(), []
    doomed, side = tokens_with_an_unsafe_release(releases), cupy.cuda.Stream(non_blocking=True)
    alone.dispatch(doomed, ids, stream=side)
    side.synchronize()
    del doomed
    with Recording(capturer, torch) as replay:
        assert not releases
        in_a_new_thread(current_gpu().timeline.retire)
        out = echo(alone, x, ids)
    assert releases
    replay()
    compare.same_bits(settled(out), tokens(1))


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


@every_capturer
def test_the_host_never_waits_in_any_capture(alone, torch, capturer):
    x, ids = to_gpu(tokens(0)), first_expert()
    with ep.capture() as other:
        echo(alone, x, ids)
    with Recording(capturer, torch) as replay:
        for call in (
            alone.check,
            alone.close,
            other.launch,
            lambda: ep.LocalCluster(alone.config, 1),
        ):
            with pytest.raises(ep.Error, match="cannot be part of a capture"):
                call()
        out = echo(alone, x, ids)
    replay()
    compare.same_bits(settled(out), tokens(0))


@every_capturer
def test_a_call_on_a_stream_outside_the_capture_is_refused(alone, torch, capturer):
    x, ids, outside = to_gpu(tokens(0)), first_expert(), cupy.cuda.Stream(non_blocking=True)
    with Recording(capturer, torch) as replay:
        got = alone.dispatch(x, ids)
        with pytest.raises(ep.Error, match="no part of that capture"):
            alone.combine(got.x, got.handle, stream=outside)
        out = alone.combine(got.x, got.handle)
    replay()
    compare.same_bits(settled(out), tokens(0))


@every_capturer
def test_a_capture_is_seen_from_other_streams_and_threads(alone, torch, capturer):
    x, ids = to_gpu(tokens(0)), first_expert()
    with Recording(capturer, torch) as replay:
        got = alone.dispatch(x, ids)
        with pytest.raises(ep.Error, match="has not ended"):
            in_a_new_thread(alone.combine, got.x, got.handle)
        with pytest.raises(ep.Error, match="another stream or thread is capturing"):
            in_a_new_thread(alone.check)
    replay()
    compare.same_bits(settled(got.x[:8]), tokens(0))


@every_capturer
@pytest.mark.parametrize("sizes", [(64, 8), (8, 64)], ids=str)
def test_a_handle_has_the_tokens_of_the_dispatch_that_ran_last(alone, torch, capturer, sizes):
    got, replays = alone.empty_dispatched(), {}
    for count in sizes:
        x, ids = to_gpu(tokens(count, count)), first_expert(count)
        with Recording(capturer, torch) as replays[count]:
            alone.dispatch(x, ids, out=got)
    for count in (*sizes, sizes[0]):
        replays[count]()
        compare.same_bits(settled(alone.combine(got.x, got.handle)), tokens(count, count))
    alone.check()


@every_capturer
def test_a_dispatch_that_was_only_captured_changes_no_handle(alone, torch, capturer):
    x, ids = to_gpu(tokens(0, 64)), first_expert(64)
    got = alone.dispatch(x, ids)
    with Recording(capturer, torch):
        alone.dispatch(x[:8], ids[:8], out=got)
    compare.same_bits(settled(alone.combine(got.x, got.handle)), tokens(0, 64))


@every_capturer
def test_a_wait_in_a_graph_of_its_own_never_takes_another_calls_rows(alone, torch, capturer):
    x, other, ids = to_gpu(tokens(0)), to_gpu(tokens(1)), first_expert()
    with Recording(capturer, torch) as start:
        pending = alone.start_dispatch(x, ids)
    with Recording(capturer, torch) as wait:
        got = pending.wait()
    start()
    wait()
    alone.check()
    compare.same_bits(settled(got.x[:8]), tokens(0))

    start()
    with pytest.raises(ep.Error, match=r"not waited for|its own start"):
        alone.dispatch(other, ids)
        wait()
        alone.check()


@every_capturer
def test_a_graph_keeps_the_tensors_that_it_was_given(alone, torch, capturer):
    x, ids = to_torch(torch, to_gpu(tokens(0))), to_torch(torch, first_expert())
    sevens = to_torch(torch, cupy.full((8, 256), 7, "bfloat16"))
    scratch = torch.empty_like(x)
    with Recording(capturer, torch) as replay:
        got = alone.dispatch(x, ids)
        alone.combine(got.x, got.handle, out=scratch)
        out = echo(alone, scratch, ids)
    del x, scratch, got
    strangers = [sevens.clone() for _ in range(8)]
    replay()
    compare.same_bits(settled(out), tokens(0))
    assert all_sevens(strangers)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_ctrl_c_as_a_capture_begins_leaves_nothing_open(alone, moment):
    class Interrupted(cupy.cuda.Stream):
        def begin_capture(self):
            if moment == "after":
                super().begin_capture()
            raise KeyboardInterrupt

    stream = Interrupted(non_blocking=True)
    with pytest.raises(KeyboardInterrupt), ep.capture(stream):
        pass
    assert not stream.is_capturing()
    assert cupy.cuda.get_current_stream().ptr == 0
    with ep.capture() as graph:
        pass
    graph.launch()
    alone.check()


def test_the_current_stream_outlasts_captures_and_calls(alone):
    x, ids = to_gpu(tokens(0)), first_expert()
    stream, other = cupy.cuda.Stream(), cupy.cuda.Stream()
    stream.use()
    try:
        with ep.capture() as graph:
            echo(alone, x, ids)
        graph.launch(other)
        echo(alone, x[::-1], ids, stream=other)
        alone.statistics(stream=other)
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
    finally:
        cupy.cuda.Stream.null.use()
