"""NVSHMEM processes of which one is late."""

import time
from importlib.util import find_spec

import pytest

import cupy_ep as ep
from tests.host.support import ProcessRanks, RoundTrip, occupy, small_config
from tests.host.test_faults import masking, verify_without

pytestmark = pytest.mark.gpu


def sleep_past_the_timeout(group):
    for nodes in ({}, {"ranks_per_node": 2}):
        with ProcessRanks(masking(timeout=2, **nodes), group) as ranks:
            (buffer,), trip = ranks.buffers, RoundTrip(ranks, [8, 128, 5, 30], layout="batched")
            with ep.capture() as graph:
                trip.run()
            buffer.reset()  # As a barrier: all have compiled.
            # The late rank wakes up in the midst of the others' replays, and replays too.
            time.sleep(2.5 * (group.rank == 1))
            start = time.monotonic()
            for _ in range(40):
                trip.load()
                graph.launch()
                verify_without(trip, 1)
                time.sleep(0.02)
            buffer.check()
            assert buffer.masked_ranks == ([0, 2, 3] if group.rank == 1 else [1])
            assert time.monotonic() - start < 20  # Not 80 timeouts.

            buffer.reset()
            trip.load()
            graph.launch()
            trip.verify()
            assert buffer.masked_ranks == []


def test_a_rank_that_wakes_up_late_is_masked_and_comes_back():
    ep.spawn(sleep_past_the_timeout, 4)


def hold_rank_2_back(group):
    with ProcessRanks(small_config(), group) as ranks:
        (buffer,), trip = ranks.buffers, RoundTrip(ranks, [8] * 3).load()
        with ep.capture() as graph:
            trip.dispatch()
            occupy(100 * (group.rank == 2))
            trip.combine()
        graph.launch()
        buffer.statistics(clear=True)
        for _ in range(10):
            graph.launch()
        return buffer.statistics()


def test_the_waits_show_a_slow_rank():
    statistics = ep.spawn(hold_rank_2_back, 3)
    by_rank = [own.combine_wait_ns.get() / 1e9 for own in statistics]
    for seconds in by_rank[:2]:
        assert 0.7 < seconds[2] < 2
        assert max(seconds[:2]) < seconds[2] / 2
    assert max(by_rank[2]) < 0.4
    if find_spec("matplotlib"):
        assert len(ep.plots.draw_statistics(statistics).axes[1].patches) == 8
