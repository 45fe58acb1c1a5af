"""V1's low-latency calls."""

import ml_dtypes
import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import deep_ep, reference
from tests.host.support import to_gpu, to_host

from .batches import (
    BFLOAT16,
    EXPERTS,
    HIDDEN,
    MOST,
    Batch,
    low_latency_round_trip,
    run_all,
    same,
    v1_buffer,
    without_new_kernels,
    without_the_group,
)


def rows_counts_and_handle(group):
    buffer, batch = v1_buffer(group), Batch(group, 0, [MOST, 5])
    loads = to_gpu(np.ones(1 + batch.local, "int32"))
    waits = to_gpu(np.zeros(group.size, "int64"))
    x, counts, handle, event, hook = buffer.low_latency_dispatch(
        batch.x, batch.ids, MOST, EXPERTS, loads[1:], waits, use_fp8=False, async_finish=True
    )
    event.current_stream_wait()
    assert (hook, handle[2:]) == (None, (MOST, HIDDEN, EXPERTS))
    same(counts, batch.counts)
    same(loads, np.array([0, *batch.counts]) + 1)
    for expert, count in enumerate(batch.counts):
        chose = batch.chose(expert)
        same(x[expert, :count], batch.all_x[chose])
        same(handle[0][expert, :count], batch.token[chose])
        by_source = np.bincount(batch.home[chose], minlength=group.size)
        same(handle[1][expert], (by_source.cumsum() - by_source) << 32 | by_source)

    # A choice that is dropped after the dispatch adds nothing, whatever its row holds.
    y = to_host(batch.scaled(x))
    y[0] = np.nan
    is_dropped = batch.all_ids % batch.local == 0
    batch.all_ids = np.where(is_dropped, -1, batch.all_ids)
    # The others may come in any order.
    choices = (to_gpu(one[batch.is_own, ::-1].copy()) for one in (batch.all_ids, batch.all_weights))
    out = batch.x.copy()
    assert buffer.low_latency_combine(to_gpu(y), *choices, handle, out=out)[0] is out
    same(out, batch.scaled_sums())
    buffer.destroy()


def casts(group):
    buffer, batch = v1_buffer(group), Batch(group, 1, [MOST, 5])
    arguments = batch.x, batch.ids, 70, EXPERTS
    for scale_format, options in (
        ("float32", {}),
        ("ue8m0", {"round_scale": True, "use_ue8m0": True}),
    ):
        (x, scales), *_ = buffer.low_latency_dispatch(*arguments, **options)
        assert scales.strides[1] == 4
        for expert, count in enumerate(batch.counts):
            expected = reference.quantize(batch.all_x[batch.chose(expert)], scale_format)
            for got, wanted in zip((x, scales), expected, strict=True):
                same(to_host(got)[expert, :count], wanted)

    global_scale = to_gpu(np.full(batch.local, 8, "float32"))
    (x, scales), *_ = buffer.low_latency_dispatch(
        *arguments, use_nvfp4=True, x_global_scale=global_scale
    )
    assert (x.shape, scales.shape) == ((140, HIDDEN // 2, 4), (32, 4, 2, 4, HIDDEN // 64, 4))
    by_row = to_host(scales).transpose(5, 2, 1, 0, 4, 3).reshape(4, 256, HIDDEN // 16)
    for expert, count in enumerate(batch.counts):
        rows, wanted = reference.quantize_nvfp4(batch.all_x[batch.chose(expert)], 8.0)
        same(to_host(x)[:count, :, expert], rows)
        same(by_row[expert, :count].view(ml_dtypes.float8_e4m3fn), wanted)
    buffer.destroy()


def limits_cost_no_kernel_and_no_gather(group):
    buffer, batch = v1_buffer(group, most=128), Batch(group, 2, [9, 12])
    with without_the_group(group):
        same(low_latency_round_trip(buffer, batch, 128), batch.scaled_sums())
        with without_new_kernels():
            for most in (96, 97):
                same(low_latency_round_trip(buffer, batch, most), batch.scaled_sums())
            with ep.capture() as graph:
                x, _, handle, *_ = buffer.low_latency_dispatch(
                    batch.x, batch.ids, 13, EXPERTS, use_fp8=False
                )
                out, *_ = buffer.low_latency_combine(x, batch.ids, batch.weights, handle)
            graph.launch()
    assert x.shape == (batch.local, 26, HIDDEN)
    same(out, batch.own_times((batch.all_weights * (batch.all_ids >= 0)).sum(1)))
    buffer.destroy()


def another_width_comes_home(group):
    buffer, batch = v1_buffer(group), Batch(group, 3, [9, 12])
    x, _, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.ids, MOST, EXPERTS, use_fp8=False)
    y, expected = np.tile(to_host(batch.scaled(x)), 2), np.tile(batch.scaled_sums(), 2)
    arguments = batch.ids, batch.weights
    same(buffer.low_latency_combine(to_gpu(y), *arguments, handle)[0], expected)
    rebuilt = handle[0], handle[1], MOST, 2 * HIDDEN, EXPERTS
    buffer.get_next_low_latency_combine_buffer(rebuilt)[...] = to_gpu(y)
    same(buffer.low_latency_combine(x, *arguments, rebuilt, zero_copy=True)[0], expected)
    buffer.destroy()


def an_idle_rank_may_have_fewer_columns(group):
    buffer, batch = v1_buffer(group), Batch(group, 4, [9, 0])
    if group.rank == 1:
        batch.ids = batch.ids[:, 1:]
    same(low_latency_round_trip(buffer, batch), batch.scaled_sums())
    buffer.destroy()


def calls_in_flight(buffer, batches, most):
    options = {"return_recv_hook": True}
    started = [
        buffer.low_latency_dispatch(one.x, one.ids, most, EXPERTS, use_fp8=False, **options)
        for one in batches
    ]
    combines = []
    for batch, (x, _, handle, _, hook) in zip(batches, started, strict=True):
        hook()
        arguments = batch.scaled(x), batch.ids, batch.weights, handle
        combines.append(buffer.low_latency_combine(*arguments, **options))
    for batch, (out, _, hook) in zip(batches, combines, strict=True):
        hook()
        same(out, batch.scaled_sums())
    buffer.destroy()


def three_calls_in_flight(group):
    calls_in_flight(v1_buffer(group), [Batch(group, seed, [MOST, 5]) for seed in range(3)], MOST)


def more_tokens_than_the_bytes_hold(group):
    batches = [Batch(group, seed, [70, 5]) for seed in range(2)]
    calls_in_flight(deep_ep.Buffer(group), batches, 70)


def what_cannot_be_honoured_is_named(group):
    buffer, batch = v1_buffer(group, use_fabric=True), Batch(group, 5, [9, 12])
    x, _, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.ids, MOST, EXPERTS, use_fp8=False)
    arguments = batch.scaled(x), batch.ids, batch.weights, handle
    for name in ("use_logfmt", "overlap"):
        with pytest.raises(NotImplementedError, match=name):
            buffer.low_latency_combine(*arguments, **{name: True})
    sglangs = {
        "packed_recv_count": x,
        "comp_signal": x,
        "block_m": 64,
        "threshold": 1,
        "num_sms": 3,
    }
    out, *_ = buffer.low_latency_combine(*arguments, overlap=False, src_signals=x, **sglangs)
    assert out.dtype == BFLOAT16
    same(out, batch.scaled_sums())
    buffer.destroy()


def weights_count_as_they_are_at_the_hook(group):
    buffer, batch = v1_buffer(group), Batch(group, 0, [MOST, 5])
    x, _, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.ids, MOST, EXPERTS, use_fp8=False)
    tokens, top_k = batch.ids.shape
    for columns in (top_k, 2 * top_k):
        weights = to_gpu(np.zeros((tokens, columns), "float32"))[:, :top_k]
        arguments = batch.scaled(x), batch.ids, weights, handle
        out, _, hook = buffer.low_latency_combine(*arguments, return_recv_hook=True)
        weights[...] = batch.weights
        hook()
        same(out, batch.scaled_sums())
    buffer.destroy()


def test_weights_at_the_hook(spawn):
    spawn(run_all, 2, weights_count_as_they_are_at_the_hook)


def test_results(spawn):
    spawn(run_all, 2, rows_counts_and_handle, casts, what_cannot_be_honoured_is_named)


def test_shapes(spawn):
    programs = (
        limits_cost_no_kernel_and_no_gather,
        another_width_comes_home,
        an_idle_rank_may_have_fewer_columns,
        three_calls_in_flight,
        more_tokens_than_the_bytes_hold,
    )
    spawn(run_all, 2, *programs)
