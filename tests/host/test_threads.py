"""Any thread may call, but only one at a time on a buffer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cupy_ep as ep
from cupy_ep.runtime.libraries import cupy
from tests import compare

from .places import echo, first_expert, in_a_new_thread, settled, tokens
from .support import occupy, small_config, to_gpu


def test_threads_may_take_turns(alone):
    got, ids = alone.empty_dispatched(), first_expert()
    for seed in range(8):
        in_a_new_thread(alone.dispatch, to_gpu(tokens(seed)), ids, out=got)
        pending = in_a_new_thread(alone.start_combine, got.x, got.handle)
        compare.same_bits(in_a_new_thread(pending.wait).get(), tokens(seed))
        in_a_new_thread(alone.check)


def test_a_call_during_another_threads_is_refused(alone):
    x, ids = to_gpu(tokens(0)), first_expert()
    with ep.capture() as graph:
        echo(alone, x, ids)

    def interrupting(shape, dtype):
        for call in (lambda: alone.dispatch(x, ids), graph.launch):
            with pytest.raises(ep.Error, match="another thread is in a call"):
                in_a_new_thread(call)
        in_a_new_thread(alone.poll)
        return cupy.empty(shape, dtype)

    compare.same_bits(echo(alone, x, ids, allocator=interrupting).get(), tokens(0))


@pytest.mark.parametrize("buffers", [1, 2])
def test_two_threads_at_once_get_their_own_rows_or_an_error(buffers):
    clusters = [ep.LocalCluster(small_config(), 1) for _ in range(buffers)]
    ids, together = first_expert(), threading.Barrier(2)

    def keep_calling(number):
        (buffer,), x, results = clusters[number % buffers].buffers, to_gpu(tokens(number)), []
        with cupy.cuda.Stream(non_blocking=True):
            together.wait()
            while len(results) < 30:
                try:
                    results.append(echo(buffer, x, ids))
                except ep.Error as error:
                    assert buffers == 1 and "another thread" in str(error)
        return results

    with ThreadPoolExecutor(2) as pool:
        for number, results in enumerate(pool.map(keep_calling, (0, 1))):
            for out in results:
                compare.same_bits(settled(out), tokens(number))
    for cluster in clusters:
        cluster.check()


@pytest.mark.simulator
def test_a_call_follows_two_threads_that_overtook_each_other_on_one_stream(monkeypatch):
    first, second = (ep.LocalCluster(small_config(), 1).buffers[0] for _ in range(2))
    shared, side = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    x, ids, late = [to_gpu(tokens(seed)) for seed in (0, 1)], first_expert(), []
    record = cupy.cuda.Event.record
    echo(first, x[0], ids).get()  # Loads the kernels, which takes longer than the delay.

    def record_and_be_overtaken(event, stream):
        record(event, stream)
        if stream is shared:
            monkeypatch.undo()
            with shared:
                occupy(200)
            late.append(in_a_new_thread(second.dispatch, x[1], ids, stream=shared))

    monkeypatch.setattr(cupy.cuda.Event, "record", record_and_be_overtaken)
    early = first.dispatch(x[0], ids, stream=shared)
    compare.same_bits(first.combine(late[0].x, early.handle, stream=side).get(), tokens(1))


def test_a_new_thread_calls_and_replays_on_the_buffers_own_gpu():
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x, ids = to_gpu(tokens(0)), first_expert()
        (buffer,) = ep.LocalCluster(small_config(), 1).buffers
        with ep.capture() as graph:
            replayed = echo(buffer, x, ids)

    def elsewhere():
        graph.launch()
        out = echo(buffer, x, ids)
        assert cupy.cuda.runtime.getDevice() == 0
        return out

    for out in (in_a_new_thread(elsewhere), replayed):
        assert out.device.id == 1
        with cupy.cuda.Device(1):
            compare.same_bits(settled(out), tokens(0))
