"""Calls with more tokens than a link has slots."""

from functools import partial

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples
from tests.samples import with_window

from .support import (
    ClusterRanks,
    ProcessRanks,
    RoundTrip,
    fetch,
    handles,
    poison,
    small_config,
    to_gpu,
)

CONFIG = with_window(small_config(hidden=64, max_tokens=24, num_sms=2), 2, 4)
TOKENS = [[24, 3], [0, 13], [4, 2]]


@pytest.mark.parametrize("schedule", ["lockstep", "concurrent"])
def test_a_cluster_passes_any_batch_through_its_buffers(schedule):
    with ClusterRanks(CONFIG, 2, schedule) as ranks:
        assert ranks.buffers[0].nbytes <= CONFIG.max_buffer_bytes
        for tokens, layout in zip(TOKENS, samples.LAYOUTS, strict=True):
            trip = RoundTrip(ranks, tokens, layout=layout, traits={"live": layout == "expert"})
            with ep.capture() as graph:
                trip.run()
            trip.load("ragged").run().verify()
            trip.load()
            graph.launch()
            trip.verify()
        ranks.check()


def size_a_result(ranks):
    trip = RoundTrip(ranks, TOKENS[0], layout="rank").load("ragged")
    sized = ranks.dispatch(*trip.inputs[:3], layout="rank", sync=True)
    rows = [int(own.num_rows[0]) for own in trip.expected]
    expected = trip.batch.reference_dispatch(CONFIG, layout="rank", capacity=rows)
    compare.dispatches([*map(fetch, sized)], trip.mine(expected))
    ys = [samples.expert_outputs(trip.rng, CONFIG, own) for own in expected]
    out = ranks.combine([*map(to_gpu, trip.mine(ys))], handles(sized))
    sums = reference.combine(CONFIG, ys, handles(expected))
    compare.combines([own.get() for own in out], trip.mine(sums))
    ranks.check()


@pytest.mark.parametrize("schedule", ["lockstep", "concurrent"])
def test_sync_sizes_a_long_result(schedule):
    with ClusterRanks(CONFIG, 2, schedule) as ranks:
        size_a_result(ranks)


def start_and_spoil(trip, biases, seen):
    """Every rank's start, then every rank's wait. In between the inputs are overwritten, the bias
    is made, and `out` is copied to `seen`."""
    buffers, inputs = trip.ranks.buffers, trip.inputs[:3]
    started = []
    for buffer, got, *own in zip(buffers, trip.got, *inputs, strict=True):
        started.append(buffer.start_dispatch(*own, out=got))
        for array in own:
            poison(array)
    for pending in started:
        pending.wait()
    started = []
    for buffer, got, y, out, (bias, _) in zip(
        buffers, trip.got, trip.y, trip.out, biases, strict=True
    ):
        for array in (out, bias) if bias is not None else (out,):
            poison(array)
        started.append(buffer.start_combine(y, got.handle, bias=bias, out=out))
        poison(y)
    for pending, out, copy, (bias, values) in [*zip(started, trip.out, seen, biases, strict=True)][
        ::-1
    ]:
        copy[...] = out
        if bias is not None:
            bias[...] = values
        pending.wait()


def reuse_inputs_after_starts(ranks):
    for tokens, layout in zip(TOKENS, ("rank", "expert", "expert"), strict=True):
        trip, has_bias = RoundTrip(ranks, tokens, layout=layout), tokens != TOKENS[1]
        values = [samples.values(trip.rng, (count, 64), "bfloat16") for count in tokens]
        biases = [(to_gpu(own) if has_bias else None, to_gpu(own)) for own in trip.mine(values)]
        seen, untouched = ([*map(to_gpu, trip.mine(values))] for _ in range(2))
        for array in untouched:
            poison(array)
        program = partial(start_and_spoil, trip, biases, seen)
        with ep.capture() as graph:
            program()
        for run in (graph.launch, program):
            trip.load("ragged")
            run()
            trip.verify_dispatch()
            bias = values if has_bias else None
            sums = reference.combine(CONFIG, trip.host_y, handles(trip.expected), bias=bias)
            compare.combines([out.get() for out in trip.out], trip.mine(sums))
            for copy, wanted in zip(seen, untouched, strict=True):
                assert copy.get().tobytes() == wanted.get().tobytes()
    ranks.check()


@pytest.mark.parametrize("tokens", [[24, 3], [2, 1]])
@pytest.mark.parametrize("columns", [slice(0, 128, 2), slice(1, 65)])
def test_wait_reads_a_bias_that_has_to_be_copied(tokens, columns):
    with ClusterRanks(CONFIG, 2) as ranks:
        trip = RoundTrip(ranks, tokens).load()
        values = [samples.values(trip.rng, (count, 64), "bfloat16") for count in tokens]
        biases = [
            (cupy.empty((len(own), 128), "bfloat16")[:, columns], to_gpu(own)) for own in values
        ]
        program = partial(start_and_spoil, trip, biases, [*map(to_gpu, values)])
        with ep.capture() as graph:
            program()
        for run in (graph.launch, program):
            trip.load()
            run()
            sums = reference.combine(CONFIG, trip.host_y, handles(trip.expected), bias=values)
            compare.combines([out.get() for out in trip.out], sums)
        ranks.check()


@pytest.mark.parametrize("schedule", ["lockstep", "concurrent"])
def test_a_result_may_lie_on_another_ranks_input(schedule):
    with ClusterRanks(CONFIG, 2, schedule) as ranks:
        trip = RoundTrip(ranks, [24, 24], layout="rank").load()
        for rank, got in enumerate(trip.got[::-1]):
            got.x[:24] = trip.inputs.x[rank]
            trip.inputs.x[rank] = got.x[:24]
        trip.out = [y[-24:] for y in trip.y[::-1]]
        trip.run().verify()
        ranks.check()


def test_a_short_calls_result_may_lie_on_another_ranks_bias():
    with ClusterRanks(CONFIG, 2) as ranks:
        trip = RoundTrip(ranks, [2, 2], layout="rank").load().dispatch()
        biases = [to_gpu(np.full((2, CONFIG.hidden), value, CONFIG.dtype)) for value in (10, 20)]
        wanted = [one.get() for one in ranks.combine(trip.y, handles(trip.got), bias=biases)]
        got = ranks.combine(trip.y, handles(trip.got), bias=biases, out=biases[::-1])
        assert [one.get().tobytes() for one in got] == [one.tobytes() for one in wanted]


def test_a_direct_y_may_not_lie_under_another_ranks_result():
    with ClusterRanks(CONFIG, 2) as ranks:
        trip = RoundTrip(ranks, [2, 2], layout="rank", direct=True).load().dispatch()
        y = [got.y for got in trip.got]
        with pytest.raises(ValueError, match="y must not overlap another rank's result"):
            ranks.combine(y, handles(trip.got), out=[y[1][:2], trip.out[1]])


def test_a_short_start_sends_at_once_after_a_long_call():
    with ClusterRanks(CONFIG, 2) as ranks:
        RoundTrip(ranks, TOKENS[0]).load().run()
        trip, (first, second) = RoundTrip(ranks, TOKENS[2]).load().dispatch(), ranks.buffers
        pending = first.start_combine(trip.y[0], trip.got[0].handle, out=trip.out[0])
        second.combine(trip.y[1], trip.got[1].handle, out=trip.out[1])
        pending.wait()
        ranks.check()
        trip.verify()


def test_a_long_combine_that_is_direct_on_one_rank_is_refused():
    with ClusterRanks(CONFIG, 2) as ranks:
        trip = RoundTrip(ranks, TOKENS[0], layout="rank", direct=True).load().dispatch()
        with pytest.raises(ValueError, match="y must be a direct result's on all ranks"):
            ranks.combine(
                [trip.got[0].y, cupy.empty(trip.got[1].y.shape, "bfloat16")], handles(trip.got)
            )


def test_a_clusters_ranks_may_start_long_calls_on_one_stream():
    with ClusterRanks(CONFIG, 2) as ranks:
        reuse_inputs_after_starts(ranks)


def in_a_process(group, program):
    with ProcessRanks(CONFIG, group) as ranks:
        program(ranks)


@pytest.mark.parametrize("program", [reuse_inputs_after_starts, size_a_result])
@pytest.mark.gpu
def test_long_calls_between_processes(spawn, program):
    spawn(in_a_process, 2, program)


def test_a_reset_ends_a_long_call_that_was_only_started():
    with ClusterRanks(CONFIG, 2) as ranks:
        trip = RoundTrip(ranks, TOKENS[0]).load()
        dropped = ranks.buffers[0].start_dispatch(*(own[0] for own in trip.inputs[:3]))
        ranks.reset()
        trip.load().run().verify()
        with pytest.raises(ep.Error, match="ended by a reset"):
            dropped.wait()
        ranks.check()


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["lockstep", "concurrent"])
def test_200_000_tokens_on_one_rank_and_none_on_its_peer(schedule):
    config, rng = small_config(max_tokens=200_000), np.random.default_rng(0)
    with ep.LocalCluster(config, 2, schedule=schedule) as cluster:
        assert cluster.buffers[0].nbytes <= 128 << 20
        x = rng.integers(-64, 64, (200_000, 256), np.int8).astype("bfloat16")
        ids = np.stack([rng.integers(0, 4, len(x)), rng.integers(4, 8, len(x))], axis=1)
        inputs = ([cupy.asarray(array), cupy.asarray(array[:0])] for array in (x, ids))
        got = cluster.dispatch(*inputs, layout="rank", capacity=len(x))
        out = cluster.combine([own.x for own in got], handles(got))
        cluster.check()
        for own in got:
            compare.same_bits(own.x.get(), x)
        compare.same_bits(out[0].get(), x + x)
