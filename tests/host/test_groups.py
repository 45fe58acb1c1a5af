"""Groups of processes: who owns NVSHMEM, where its memory goes, and steps that a rank misses."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.runtime import bootstrap, symmetric
from cupy_ep.runtime.libraries import cupy
from tests import compare
from tests.simulator.cuda import memory, tasks

from .places import echo, in_a_new_thread, tokens
from .support import small_config, to_gpu

MIB = 1 << 20


def of_size(group, mebibytes, **changes):
    tokens = round(32 * mebibytes / group.size)
    config = small_config(hidden=8192, max_tokens=tokens, max_buffer_bytes=1 << 40, **changes)
    assert abs(config.buffer_bytes(group.size) / MIB - mebibytes) < 0.02 * mebibytes + 1
    return config


def crossing(group):
    """Tokens, and ids that send them to another rank."""
    return to_gpu(tokens(group.rank)), to_gpu(np.array([[7 * (group.rank == 0), -1]] * 8))


def assert_works(group, buffer=None):
    buffer = buffer or ep.Buffer(group, small_config())
    compare.same_bits(echo(buffer, *crossing(group)).get(), tokens(group.rank))
    buffer.check()


def used_mebibytes(group):
    group.all_gather(b"")
    free, total = cupy.cuda.runtime.memGetInfo()
    group.all_gather(b"")
    return (total - free) / MIB


def leave_free(group, nbytes):
    """For each rank. Returns what takes up the rest."""
    if tasks.gpus:
        memory.GPU_BYTES -= memory.free_bytes() - nbytes
        return None
    used_mebibytes(group)
    spare = cupy.cuda.runtime.memGetInfo()[0] - nbytes * group._sharers
    hog = cupy.cuda.Memory(spare) if group.rank == 0 else None
    used_mebibytes(group)
    return hog


def close_one_of_two_groups(group):
    other = ep.init(group)
    buffer = ep.Buffer(other, small_config())
    group.close()
    assert_works(other, buffer)
    x, ids = crossing(other)
    with ep.capture() as graph:
        echo(buffer, x, ids)
    other.close()
    assert not bootstrap.is_running()
    with pytest.raises(ep.Error, match="closed"):
        graph.launch()


def test_nvshmem_ends_with_the_last_group(spawn):
    spawn(close_one_of_two_groups, 2)


def replay_after_closing(group):
    stream, buffer, (x, ids) = cupy.cuda.Stream(), ep.Buffer(group, small_config()), crossing(group)
    with stream:
        stream.begin_capture()
        out = echo(buffer, x, ids)
        graph = stream.end_capture()
    group.close()
    with ep.init(group) as later, ep.Buffer(later, small_config()) as stranger:
        for seed in (3, 4):
            x.set(tokens(seed))
            graph.launch(stream)
            stream.synchronize()
            compare.same_bits(out.get(), tokens(seed))
            assert_works(later, stranger)
    assert bootstrap.is_running()
    del graph
    deadline = time.monotonic() + 20  # CUDA tells of a graph's end on a thread of its own.
    while bootstrap.is_running():
        assert time.monotonic() < deadline
        ep.init(group).close()


def test_another_captures_graph_keeps_its_memory_past_its_group(spawn):
    spawn(replay_after_closing, 2)


def come_and_go(group):
    live, sizes = ep.Buffer(group, small_config()), np.random.default_rng(0).integers(1, 600, 50)
    assert_works(group, live)
    before, used = used_mebibytes(group), []
    for number, size in enumerate([600, *sizes]):
        if number % 3 == 0:
            ep.Buffer(group, of_size(group, size))
        elif number % 3 == 1:
            ep.Buffer(group, of_size(group, size)).close()
        else:
            cycle = [ep.Buffer(group, of_size(group, size))]
            cycle.append(cycle)
            del cycle
        used.append(used_mebibytes(group))
    assert len(set(used)) == 1
    for size in range(700, 1300, 100):
        ep.Buffer(group, of_size(group, size))
    assert used_mebibytes(group) - before <= (1200 + 128) * group._sharers
    before = used_mebibytes(group)
    for _ in range(4):
        ep.deep_ep.Buffer(group, MIB if tasks.gpus else 1 << 30)
    assert used_mebibytes(group) - before < 16
    assert_works(group, live)
    return used[0]


def run_out_of_memory(group):
    assert_works(group)
    hog = leave_free(group, 1331 * MIB)
    with pytest.raises(ep.Error, match=r"no room for .* free memory"):
        ep.Buffer(group, of_size(group, 1280))
    assert group.reserve(1280 * MIB) is None
    # What the heap has already is no reason to refuse, in one piece or with more.
    for size in (700, 700, 1100, 1100):
        ep.Buffer(group, of_size(group, size))
    first, second, third = (ep.Buffer(group, of_size(group, 350)) for _ in range(3))
    del first, third
    with pytest.raises(ep.Error, match="no room"):  # Though that much is free, in two pieces.
        ep.Buffer(group, of_size(group, 700))
    with pytest.raises(ep.Error, match=r"no room for .* direct result"):
        second.empty_dispatched(direct=True, capacity=1 << 16)
    del hog
    assert_works(group)


@pytest.mark.whole_gpu
@pytest.mark.parametrize("program", [come_and_go, run_out_of_memory])
def test_memory_is_reused_and_a_shortage_is_an_error(program, spawn):
    print(spawn(program, 2))


def start_small(group):
    buffer = ep.Buffer(group, small_config())
    assert_works(group, buffer)
    return used_mebibytes(group)


@pytest.mark.whole_gpu
def test_a_group_and_a_small_buffer_take_under_a_gibibyte(spawn):
    before = np.subtract(*cupy.cuda.runtime.memGetInfo()[::-1]) / MIB
    (used,) = spawn(start_small, 1)
    print(f"{used - before:.0f} MiB, with the CUDA context")
    assert used - before < 1024


def outgrow_a_fixed_heap(group):
    with pytest.raises(ep.Error, match=r"no room .* raise NVSHMEM_SYMMETRIC_SIZE"):
        ep.Buffer(group, of_size(group, 2048))
    for _ in range(3):
        ep.Buffer(group, of_size(group, 900))
    assert_works(group)


def test_a_fixed_heap_names_its_size(spawn, monkeypatch):
    monkeypatch.setenv("NVSHMEM_DISABLE_CUDA_VMM", "1")
    spawn(outgrow_a_fixed_heap, 2)


def collective_steps(group, buffer):
    return {
        "making a Buffer": lambda: ep.Buffer(group, buffer.config),
        "making a direct result": lambda: buffer.empty_dispatched(direct=True),
        "resetting buffer 1": buffer.reset,
    }


def come_too_late(group, step, folder):
    buffer = ep.Buffer(group, small_config(timeout=2))
    take_step, start = collective_steps(group, buffer)[step], time.monotonic()
    if group.rank == 0:
        with pytest.raises(ep.PeerTimeoutError, match=f"no answer within 5 s while {step}"):
            take_step()
        assert 5 <= time.monotonic() - start < 9
        (folder / "gave up").touch()
    while not (folder / "gave up").exists():
        time.sleep(0.05)
    take_step()
    assert_works(group)


@pytest.mark.parametrize(
    "step", ["making a Buffer", "making a direct result", "resetting buffer 1"]
)
def test_a_step_that_a_rank_misses_ends_in_time_and_can_be_taken_again(step, spawn, tmp_path):
    spawn(come_too_late, 2, step, tmp_path)


def leave_steps_behind(group, folder):
    buffer = ep.Buffer(group, small_config(timeout=2))
    if group.rank == 0:
        with pytest.raises(ep.PeerTimeoutError):
            buffer.reset()
        (folder / "gave up").touch()
    while not (folder / "gave up").exists():
        time.sleep(0.05)
    time.sleep(0.5 * group.rank)
    with ep.init(group) as other:
        assert_works(other)
    assert_works(group, buffer)


def test_another_step_may_follow_one_that_was_given_up(spawn, tmp_path):
    spawn(leave_steps_behind, 2, tmp_path)


def mix_groups_up(group):
    groups = [group, ep.init(group)]
    buffers = [ep.Buffer(one, small_config()) for one in groups]
    with pytest.raises(ep.Error, match="making a direct result in group 2"):
        buffers[group.rank].empty_dispatched(direct=True)

    def from_another_thread(shape, dtype):
        with pytest.raises(ep.Error, match="another thread is in a collective step"):
            in_a_new_thread(ep.Buffer, groups[1], small_config())
        return cupy.empty(shape, dtype)

    buffers[0].empty_dispatched(direct=True, allocator=from_another_thread)
    # As if a thread were allocating through another communicator.
    busy = symmetric._exclusively() if group.rank == 1 else contextlib.nullcontext()
    with busy, pytest.raises(ep.Error, match="another thread is starting, allocating"):
        ep.Buffer(group, small_config())
    for one in groups:
        assert_works(one)


def test_steps_of_two_groups_are_never_taken_for_each_other(spawn):
    spawn(mix_groups_up, 2)


def drop_a_buffer_that_waits(group):
    assert_works(group)  # Compiles.

    def in_a_new_group(timeout):
        buffer = ep.Buffer(other := ep.init(group), small_config(timeout=timeout))
        if group.rank == 0:
            buffer.dispatch(*crossing(group))
        return other

    other, start = in_a_new_group(60), time.monotonic()
    with pytest.raises(KeyError), other:
        raise KeyError
    assert time.monotonic() - start < 30

    other = in_a_new_group(2)
    if group.rank == 0:
        with pytest.warns(RuntimeWarning, match="PeerTimeoutError"):
            other.close()


def test_a_dropped_buffer_tells_of_its_error_and_its_waits_can_be_ended(spawn):
    spawn(drop_a_buffer_that_waits, 2)


def interrupt_an_allocation(group):
    malloc = group._heap._malloc

    def interrupted(*arguments):
        del group._heap._malloc
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.5)
        return malloc(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    group._heap._malloc = interrupted
    with pytest.raises(KeyboardInterrupt):
        ep.Buffer(group, small_config())
    assert_works(group)
    group.close()
    assert not bootstrap.is_running()


def test_ctrl_c_in_an_allocation_leaves_the_group_usable(spawn):
    spawn(interrupt_an_allocation, 1)


def fail_alone(group):
    buffer, is_wrong = ep.Buffer(group, small_config()), group.rank == 1
    layout, nbytes = ("rows", -1) if is_wrong else ("rank", MIB)

    def init_with_a_bad_setting():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUPY_EP_BOOTSTRAP_TIMEOUT", "soon" if is_wrong else "300")
            ep.init(group)

    def reset_a_closed_buffer():
        spare = ep.Buffer(group, small_config())
        if is_wrong:
            spare.close()
        spare.reset()

    for step, error, words in [
        (lambda: ep.Buffer(group, None if is_wrong else small_config()), TypeError, "a Config"),
        (lambda: buffer.empty_dispatched(direct=True, layout=layout), ValueError, "layout must"),
        (lambda: group.reserve(nbytes), ValueError, "nbytes must"),
        (lambda: group.all_gather("" if is_wrong else b""), TypeError, "must be bytes"),
        (init_with_a_bad_setting, ValueError, "a positive number"),
        (reset_a_closed_buffer, ep.Error, "is closed"),
    ]:
        words = words if is_wrong else f"rank 1 failed while .*{error.__name__}: .*{words}"
        with pytest.raises(error if is_wrong else ep.Error, match=words):
            step()
    assert_works(group, buffer)
    assert_works(group)


def test_a_failure_on_one_rank_reaches_all(spawn):
    spawn(fail_alone, 2)


def keep_to_oneself(group):
    with pytest.raises(ep.Error, match="NVSHMEM is already running, but not on just these 1 ranks"):
        ep.init(Alone())
    return [name for name in os.environ if name.startswith("NVSHMEM_")]


class Alone:
    rank, size = 0, 1

    def all_gather(self, data):
        return [data]


def test_a_start_leaves_no_settings_behind_and_serves_only_its_ranks(spawn):
    ours = [name for name in os.environ if name.startswith("NVSHMEM_")]
    assert spawn(keep_to_oneself, 2) == [ours] * 2
