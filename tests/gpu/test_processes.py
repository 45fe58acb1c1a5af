"""Groups of real processes: how they start, disagree, fail and end."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.runtime.libraries import cupy
from tests import compare
from tests.host.places import echo, tokens
from tests.host.support import ProcessRanks, RoundTrip, handles, small_config, to_gpu

pytestmark = pytest.mark.gpu


def round_trip(group, **changes):
    with ProcessRanks(small_config(**changes), group) as ranks:
        RoundTrip(ranks, [8] * group.size).load().run().verify()
        ranks.check()
    return group.rank


def disagree_then_agree(group):
    for field, values in (
        ("max_tokens", (64, 128)),
        ("hidden", (256, 512)),
        ("dtype", ("bfloat16", "float16")),
    ):
        with pytest.raises(ep.ConfigMismatchError, match=f"{field} is {values[0]!r} on rank 0"):
            ep.Buffer(group, small_config(**{field: values[group.rank]}))
    with pytest.raises(ep.Error, match="no room"):
        ep.Buffer(
            group,
            small_config(
                hidden=32768,
                max_tokens=1 << 18,
                top_k=8,
                reduction="exact",
                max_buffer_bytes=1 << 40,
            ),
        )
    return round_trip(group, timeout=30 + group.rank)


def test_every_rank_raises_when_configs_differ():
    assert ep.spawn(disagree_then_agree, 2) == [0, 1]


def make_and_close_buffers(group):
    addresses = set()
    for _ in range(20):
        buffer = ep.Buffer(group, small_config(max_tokens=4096))
        addresses.add(buffer._endpoint.address)
        buffer.close()
        buffer.close()
    round_trip(group)
    group.close()
    group.close()
    return len(addresses)


def test_closed_buffers_are_reused():
    assert ep.spawn(make_and_close_buffers, 2) == [1, 1]


def overlap_two_buffers_across_nodes(group):
    config = small_config(ranks_per_node=2, forward=True)
    with ProcessRanks(config, group) as first, ProcessRanks(config, group) as second:
        trips = [
            RoundTrip(ranks, [128, 9, 0, 40], seed) for seed, ranks in enumerate((first, second))
        ]
        with ep.capture() as graph:
            started = [t.ranks.start_dispatch(*t.inputs[:3], out=t.got)[0] for t in trips]
            for pending in reversed(started):
                pending.wait()
            started = [t.ranks.start_combine(t.y, handles(t.got), out=t.out)[0] for t in trips]
            for pending in started:
                pending.wait()
        for _ in range(3):
            for trip in trips:
                trip.load()
            graph.launch()
            for trip in trips:
                trip.verify()


def test_split_calls_cross_nodes():
    ep.spawn(overlap_two_buffers_across_nodes, 4)


def make_buffers_in_a_reserve(group):
    assert group.all_gather(bytes([group.rank])) == [b"\0", b"\1"]
    assert group.ranks_per_node == 2
    reserve, ids = group.reserve(64 << 20), to_gpu(np.array([[7 * (1 - group.rank), -1]] * 8))
    x, far = to_gpu(tokens(group.rank)), small_config(ranks_per_node=1)
    with ep.capture() as graph:
        out = echo(near := ep.Buffer(group, small_config(), reserve=reserve), x, ids)
        with pytest.raises(ep.Error, match="cannot be part of a capture"):
            ep.Buffer(group, far, reserve=reserve)
    graph.launch()
    near.check()
    compare.same_bits(out.get(), tokens(group.rank))
    with ep.Buffer(group, far, reserve=reserve) as buffer:
        compare.same_bits(echo(buffer, x, ids).get(), tokens(group.rank))


def test_a_buffer_is_made_in_a_capture_only_if_the_reserve_has_its_nodes():
    ep.spawn(make_buffers_in_a_reserve, 2)


def keep_a_direct_result(group):
    with ep.Buffer(group, small_config()) as buffer:
        with pytest.raises(ep.ConfigMismatchError, match="direct results differ"):
            buffer.empty_dispatched(capacity=8 + group.rank, direct=True)
        got = buffer.empty_dispatched(direct=True)
    group.close()
    got.y[...] = 3
    return float(got.y[-1, -1].get())


def test_a_direct_results_memory_outlives_its_group():
    assert ep.spawn(keep_a_direct_result, 2) == [3, 3]


def drop_a_buffer_on_one_rank(group):
    kept = ep.Buffer(group, small_config())
    if group.rank == 0:
        del kept
        gc.collect()
    return round_trip(group)


def test_dropping_a_buffer_is_not_collective():
    assert ep.spawn(drop_a_buffer_on_one_rank, 2) == [0, 1]


class Pair:
    """A communicator that, like most, waits for a dead peer without end."""

    size = 2

    def __init__(self, rank, queues):
        self.rank, self._queues = rank, queues

    def all_gather(self, data):
        self._queues[1 - self.rank].put(data)
        return [data, self._queues[self.rank].get()][:: 1 - 2 * self.rank]


def close_after_the_peer_died(rank, queues):
    group = ep.init(Pair(rank, queues))
    buffer = ep.Buffer(group, small_config(timeout=1))
    if rank == 1:
        time.sleep(0.5)  # For its last message to leave.
        os._exit(3)
    buffer.close()
    with pytest.warns(UserWarning, match="closed its group alone: no answer within 1 s"):
        group.close()
    assert cupy.arange(3).get().tolist() == [0, 1, 2]


def test_closing_after_a_peer_has_died_returns():
    context = multiprocessing.get_context("spawn")
    queues = [context.Queue(), context.Queue()]
    processes = [
        context.Process(target=close_after_the_peer_died, args=(rank, queues), daemon=True)
        for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 3]


def start_late(group):
    with ProcessRanks(ep.Config(8, 2, 256, 128), group) as ranks:
        trip = RoundTrip(ranks, [8, 8]).load()
        time.sleep(10 * group.rank)
        trip.run().verify()


def test_first_call_with_an_empty_cache_and_a_late_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_EP_CACHE_DIR", str(tmp_path))
    ep.spawn(start_late, 2)
    assert len(list(tmp_path.iterdir())) == 2


def leave_before_combine(group, ranks_per_node):
    # Compiles, so that the timeout below is only about the peer.
    round_trip(group, ranks_per_node=ranks_per_node)
    with ProcessRanks(small_config(timeout=2, ranks_per_node=ranks_per_node), group) as ranks:
        trip = RoundTrip(ranks, [8, 8]).load().dispatch()
        if group.rank == 1:
            return None
        start = time.monotonic()
        with pytest.raises(ep.PeerTimeoutError) as caught:
            trip.combine().ranks.check()
        return caught.value.ranks, time.monotonic() - start, cupy.arange(3).get().tolist()


@pytest.mark.parametrize("ranks_per_node", [2, 1])
def test_a_dead_peer_is_named_in_time(ranks_per_node):
    late, seconds, still_computes = ep.spawn(leave_before_combine, 2, ranks_per_node)[0]
    assert (late, still_computes) == ([1], [0, 1, 2])
    assert 2 <= seconds < 5


def fail_while_a_peer_waits(group, how, clock_file):
    with ProcessRanks(small_config(timeout=300), group) as ranks:
        trip = RoundTrip(ranks, [8, 8]).load().run()
        ranks.check()
        if group.rank == 1:
            time.sleep(0.5)
            clock_file.write_text(str(time.time()))
            if how == "exits":
                os._exit(3)
            if how == "is interrupted":
                os.kill(os.getppid(), signal.SIGINT)
                time.sleep(300)
            raise KeyError("rank 1 gives up")
        trip.run().ranks.check()


def processes_with(setting):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if setting.encode() in path.read_bytes():
                found.append(path.with_name("cmdline").read_text())
    return [command for command in found if "resource_tracker" not in command]


@pytest.mark.parametrize(
    "how, error, message",
    [
        ("raises", KeyError, "rank 1 gives up"),
        ("exits", ep.Error, "rank 1 ended with exit code 3"),
        ("is interrupted", KeyboardInterrupt, None),
    ],
)
def test_one_ranks_failure_ends_all_and_leaves_nothing(how, error, message, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_EP_TEST_MARK", str(tmp_path))
    with pytest.raises(error, match=message) as caught:
        ep.spawn(fail_while_a_peer_waits, 2, how, tmp_path / "clock")
    assert time.time() - float((tmp_path / "clock").read_text()) < 8
    assert processes_with(f"CUPY_EP_TEST_MARK={tmp_path}") == []
    if how == "raises":
        assert "in fail_while_a_peer_waits" in str(caught.value.__cause__)
