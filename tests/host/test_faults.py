"""Lost peers, different calls, masks, resets and statistics."""

import gc
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.dlpack import tensor_in
from cupy_ep.runtime.libraries import cupy
from tests import compare
from tests.manual import ROOT

from .support import ClusterRanks, RoundTrip, fetch, handles, small_config


@pytest.mark.gpu
@pytest.mark.parametrize("nodes", [{}, {"ranks_per_node": 1}], ids=["one node", "two nodes"])
def test_sixty_layers_spend_one_timeout_and_poll_never_waits(nodes):
    with ClusterRanks(small_config(timeout=1, **nodes), 2) as ranks:
        trip, alone = RoundTrip(ranks, [8, 8]).load(), ranks.buffers[0]
        x, ids = trip.inputs.of_rank(0)[:2]
        with ep.capture() as graph:
            for _ in range(60):
                got = alone.dispatch(x, ids, out=trip.got[0])
                alone.combine(got.x, got.handle)
        start = time.monotonic()
        graph.launch()
        alone.poll()
        assert time.monotonic() - start < 0.9
        with pytest.raises(ep.PeerTimeoutError, match=r"rank 1 did not reach call 1 \(dispatch\)"):
            while time.monotonic() - start < 10:
                alone.poll()
        with pytest.raises(ep.PeerTimeoutError):
            alone.check()
        assert 1 <= time.monotonic() - start < 2
        assert got.source.get().max() < ranks.config.max_tokens  # Only its own tokens.

        with pytest.raises(ep.Error, match="its own reset"):
            alone.reset()
        ranks.reset()
        trip.load().run().verify()
        ranks.check()


DIFFERENT_CALLS = {
    "dispatch against combine": lambda b, x, ids, got: b.start_combine(got.x, got.handle),
    "FP8 against bfloat16": lambda b, x, ids, got: b.start_dispatch(x, ids, quantize="fp8"),
    "a layout with other replies": lambda b, x, ids, got: b.start_dispatch(x, ids, layout="rank"),
}


@pytest.mark.parametrize("name", DIFFERENT_CALLS)
def test_both_ranks_are_told_of_different_calls(name):
    with ClusterRanks(small_config(reduction="exact"), 2) as ranks:
        trip = RoundTrip(ranks, [8, 8]).load().dispatch()
        first, second = zip(*trip.inputs[:2], strict=True)
        started = [
            ranks.buffers[0].start_dispatch(*first),
            DIFFERENT_CALLS[name](ranks.buffers[1], *second, trip.got[1]),
        ]
        for pending in started:
            pending.wait()
        for rank, buffer in enumerate(ranks.buffers):
            with pytest.raises(ep.ConfigMismatchError, match=f"rank {1 - rank} made a different"):
                buffer.check()
        ranks.reset()
        trip.load().run().verify()


def test_an_array_on_another_gpu_is_refused_by_name(alone):
    class Elsewhere:
        array = cupy.zeros((8, 256), "bfloat16")

        def __dlpack_device__(self):
            return 2, 7

        def __dlpack__(self, stream):
            capsule = self.array.__dlpack__(stream=stream)
            tensor_in(capsule).device_id = 7
            return capsule

    with pytest.raises(ValueError, match="x must be on GPU 0, got an array on GPU 7"):
        alone.dispatch(Elsewhere(), cupy.zeros((8, 2), "int32"))


def verify_without(trip, late):
    """On the other ranks: neither its tokens nor its experts took part."""
    config = trip.ranks.config
    trip.batch.topk_idx[late][...] = -1
    expected = trip.batch.reference_dispatch(config, **trip.options)
    trip.host_y[late][...] = 0
    sums = reference.combine(config, trip.host_y, handles(expected))
    for rank, got, out in zip(trip.ranks.here, trip.got, trip.out, strict=True):
        if rank != late:
            compare.dispatch(fetch(got), expected[rank])
            compare.combine(out.get(), sums[rank])


def masking(**changes):
    return small_config(top_k=4, reduction="exact", on_timeout="mask", **changes)


def test_a_named_rank_is_masked_in_a_graph_from_before():
    with ClusterRanks(masking(), 4) as ranks:
        trip = RoundTrip(ranks, [8, 128, 5, 30], layout="batched", direct=True)
        with ep.capture() as graph:
            trip.run()
        ranks.mask([1])
        assert [buffer.masked_ranks for buffer in ranks.buffers] == [[1], [0, 2, 3], [1], [1]]
        for _ in range(3):
            trip.load()
            graph.launch()
            verify_without(trip, 1)
        ranks.check()

        ranks.reset()
        assert not any(buffer.masked_ranks for buffer in ranks.buffers)
        trip.combine()
        with pytest.raises(ep.RoutingError, match="since the last reset"):
            ranks.check()
        trip.load()
        graph.launch()
        trip.verify()
        ranks.check()


def test_naming_a_rank_ends_the_wait_for_it():
    with ClusterRanks(masking(timeout=300), 4) as ranks:
        ranks.buffers[0].dispatch(*RoundTrip(ranks, [8] * 4).inputs.of_rank(0)[:2])
        start = time.monotonic()
        ranks.buffers[0].mask([1, 2, 3])
        assert time.monotonic() - start < 5
        ranks.check()


def test_masks_and_resets_refuse_by_name(ranks):
    with pytest.raises(ep.Error, match="on_timeout='mask'"):
        ranks.mask([1])
    with ClusterRanks(masking(), 4) as four, pytest.raises(ValueError, match="0 to 3, got 4"):
        four.mask([4])


@pytest.mark.parametrize("nodes", [{}, {"ranks_per_node": 1}], ids=["one node", "two nodes"])
@pytest.mark.parametrize("starters", [[1], [0, 1]], ids=str)
def test_a_reset_drops_a_call_that_was_only_started(nodes, starters):
    with ClusterRanks(small_config(**nodes), 2) as ranks:
        trip = RoundTrip(ranks, [8, 8]).load()
        started = [ranks.buffers[r].start_dispatch(*trip.inputs.of_rank(r)[:2]) for r in starters]
        with pytest.raises(ep.Error, match=r"not waited for.*reset\(\)"):
            trip.run()
        ranks.reset()
        trip.load().run().verify()
        with pytest.raises(ep.Error, match="ended by a reset"):
            started[0].wait()
        ranks.check()


def test_both_ranks_are_told_of_handles_from_different_dispatches(ranks):
    first, second = (RoundTrip(ranks, [8, 8], seed).load().dispatch() for seed in (1, 2))
    ranks.dispatch(first.inputs.x, handle=[first.got[0].handle, second.got[1].handle])
    for buffer in ranks.buffers:
        with pytest.raises(ep.ConfigMismatchError, match="made a different"):
            buffer.check()


@pytest.mark.parametrize("end", ["with", "close", "del"])
@pytest.mark.parametrize("error", ["PeerTimeoutError", "RoutingError"])
def test_an_error_that_no_check_has_raised_is_a_warning_at_the_end(end, error):
    cluster = ep.LocalCluster(small_config(timeout=0.05), 2)
    x, ids = cupy.zeros((8, 256), "bfloat16"), cupy.full((8, 2), 99, "int32")
    if error == "RoutingError":
        cluster.dispatch([x, x], [ids, ids])
    else:
        cluster.buffers[0].dispatch(x, cupy.zeros((8, 2), "int32"))
    cupy.cuda.Device().synchronize()
    with pytest.warns(RuntimeWarning, match=error):
        if end == "del":
            del cluster
            gc.collect()
        elif end == "close":
            cluster.close()
        else:
            with cluster:
                pass


def test_the_longest_timeout_is_taken():
    with ClusterRanks(small_config(timeout=sys.float_info.max), 2) as ranks:
        RoundTrip(ranks, [8, 8]).load().run().verify()


@pytest.fixture
def interruptible():
    """A shell's background jobs start with SIGINT ignored, and Python leaves it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("on_timeout", ["raise", "mask"])
def test_ctrl_c_ends_a_check_and_the_wait_behind_it(on_timeout):
    with ClusterRanks(small_config(timeout=300, on_timeout=on_timeout), 2) as ranks:
        trip = RoundTrip(ranks, [8, 8]).load().run()
        ranks.buffers[0].dispatch(*trip.inputs.of_rank(0)[:2])
        start, ctrl_c = time.monotonic(), threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):
            ctrl_c.start()
            ranks.check()
        with pytest.raises(ep.Error):
            trip.run()
        ranks.reset()
        assert time.monotonic() - start < 30
        trip.load().run().verify()
        ranks.check()


def test_the_load_adds_up_under_replay(ranks):
    trip, chosen = RoundTrip(ranks, [8, 100], layout="rank"), []
    with ep.capture() as graph:
        trip.run()
        inside = ranks.buffers[1].statistics()
    for _ in range(3):
        chosen += trip.load().batch.topk_idx
        graph.launch()
    expected = np.bincount(np.concatenate(chosen).ravel())[4:].tolist()
    assert inside.tokens_per_expert.get().tolist() == expected
    assert ranks.buffers[1].statistics(clear=True).tokens_per_expert.get().tolist() == expected
    came = [(np.concatenate(chosen[source::2]) < 4).any(axis=1).sum() for source in (0, 1)]
    assert ranks.buffers[0].statistics().tokens_per_source.get().tolist() == came
    assert not ranks.buffers[1].statistics().tokens_per_expert.get().any()


def test_a_sized_dispatch_that_fails_after_its_send_cannot_be_made_again(alone):
    x, ids = cupy.zeros((8, 256), "bfloat16"), cupy.zeros((8, 2), "int32")
    with pytest.raises(ep.Error, match=r"allocator must return.*must reset"):
        alone.dispatch(x, ids, sync=True, allocator=lambda shape, dtype: cupy.empty(shape, "int32"))
    with pytest.raises(ep.Error, match="interrupted halfway"):
        alone.dispatch(x, ids)


def test_a_watchdog_may_mask_while_another_thread_calls():
    with ClusterRanks(masking(), 4) as ranks:
        trip, has_stopped = RoundTrip(ranks, [8] * 4, layout="batched"), threading.Event()
        ranks.mask([1])

        def keep_masking():
            while not has_stopped.wait(1e-3):
                ranks.mask([1])

        with ThreadPoolExecutor(1) as pool:
            watchdog = pool.submit(keep_masking)
            try:
                for _ in range(20):
                    verify_without(trip.load().run(), 1)
            finally:
                has_stopped.set()
        watchdog.result()
        assert ranks.buffers[0].masked_ranks == [1]


@pytest.mark.simulator
def test_a_buffer_that_outlives_the_modules_ends_quietly():
    """Python's exit empties the modules that something still holds, the latest imports first."""
    program = """
        import os, sys, cupy_ep as ep
        from tests.simulator.cuda import simulated_cuda
        with simulated_cuda(seed=0):
            os.kept = ep.LocalCluster(ep.Config(4, 1, 8, 1), 1)
        sys.kept = [*sys.modules.values()]
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "Endpoint" not in ended.stderr  # The simulator has complaints of its own by then.
