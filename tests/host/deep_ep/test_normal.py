"""V1's normal calls."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import deep_ep
from cupy_ep.runtime.devices import Gpu, current_gpu
from tests.host.support import to_gpu

from .batches import (
    BFLOAT16,
    HIDDEN,
    TOP_K,
    Batch,
    layout_of,
    normal_dispatch,
    run_all,
    same,
    v1_buffer,
    without_new_kernels,
    without_the_group,
)


def round_trip(buffer, batch, **options):
    x, ids, weights, counts, handle, event = normal_dispatch(
        buffer, batch, expert_alignment=4, **options
    )
    with event:
        pass
    same(x, batch.all_x[batch.arrives])
    same(ids, batch.local_ids)
    same(weights, (batch.all_weights * batch.is_local)[batch.arrives])
    assert (ids.dtype, counts) == ("int64", [count + -count % 4 for count in batch.counts])
    same(handle[0][:, batch.rank], batch.source_ends)
    same(handle[-4], batch.source_ends)
    same(handle[3], batch.token[batch.arrives])

    bias = to_gpu(np.ones(batch.x.shape, BFLOAT16))
    out, summed, event = buffer.combine(x, handle, weights + 1, (bias, bias), **options)
    with event:
        pass
    same(out, batch.own_times(batch.copies) + 2)
    expected = batch.all_weights * (batch.all_ids >= 0) + batch.copies[:, None]
    same(summed, expected[batch.is_own])
    return handle


def lengths_cost_no_kernel_and_no_gather(group):
    buffer = v1_buffer(group)
    with without_the_group(group):
        round_trip(buffer, Batch(group, 0, [300, 270]))
        with without_new_kernels():
            round_trip(buffer, Batch(group, 1, [20, 0]), async_finish=True)
            round_trip(buffer, Batch(group, 2, [5, 1100], top_k=5))
    buffer.destroy()


def rows_of_any_dtype_and_width(group):
    buffer, batch = deep_ep.Buffer(group), Batch(group, 3, [20, 7])
    handle = round_trip(buffer, batch)
    scales = batch.all_x[:, :2].astype("float32")
    by_column = to_gpu(scales[batch.is_own].T.copy()).swapaxes(0, 1)
    for dtype in (ml_dtypes.float8_e4m3fn, "int64"):
        rows = to_gpu(batch.all_x[batch.is_own].astype(dtype))
        (x, got_scales), *nothing, _ = buffer.dispatch((rows, by_column), handle=handle)
        assert (x.dtype, nothing) == (rows.dtype, [None] * 4)
        same(x, batch.all_x[batch.arrives])
        same(got_scales, scales[batch.arrives])
    wide = np.tile(batch.all_x[batch.arrives], 2)
    out, weights, _ = buffer.combine(to_gpu(wide), list(handle))
    same(out, np.tile(batch.own_times(batch.copies), 2))
    assert weights is None
    buffer.destroy()


def an_expert_named_twice_keeps_both_slots(group):
    buffer, x = v1_buffer(group), to_gpu(np.ones((1, HIDDEN), BFLOAT16))
    ids, weights = to_gpu(np.array([[7, 7]])), to_gpu(np.array([[1, 2]], "float32"))
    assert layout_of(buffer, ids)["num_tokens_per_expert"].tolist() == [0] * 7 + [2]
    # With ids, only the length of these counts is read.
    got, ids, weights, counts, handle, _ = buffer.dispatch(
        x, topk_idx=ids, topk_weights=weights, num_tokens_per_expert=to_gpu(np.zeros(8, "int32"))
    )
    rows = 2 * group.rank
    same(ids, np.full((rows, 2), 3))
    same(weights, np.tile([1, 2], (rows, 1)))
    assert counts == [0, 0, 0, 2 * rows]
    gradients = to_gpu(np.full((rows, 2), 40, "float32"))
    same(buffer.combine(got, handle, gradients)[1], np.array([[40, 40]]))
    buffer.destroy()


def an_idle_rank_may_have_fewer_columns(group):
    buffer, batch = v1_buffer(group), Batch(group, 4, [9, 0])
    if group.rank == 1:
        batch.ids, batch.weights = batch.ids[:, 1:], batch.weights[:, 1:]
    x, ids, weights, _, handle, _ = normal_dispatch(buffer, batch)
    same(ids, batch.local_ids)
    out, summed, _ = buffer.combine(x, handle, weights)
    same(out, batch.own_times(batch.copies))
    assert summed.shape[1] == TOP_K
    buffer.destroy()


def routing_by_rank_alone(group):
    buffer, batch = v1_buffer(group), Batch(group, 5, [20, 300])
    layout = layout_of(buffer, batch.ids)
    x, ids, weights, counts, handle, _ = buffer.dispatch(batch.x, **layout)
    same(x, batch.all_x[batch.arrives])
    assert (ids, weights, counts) == (None, None, batch.counts.tolist())
    same(buffer.combine(x, handle)[0], batch.own_times(batch.copies))
    buffer.destroy()


def worst_case_rows_in_a_graph_with_no_warm_up(group):
    buffer, own = v1_buffer(group), Batch(group, 6, [20, 3])
    with ep.capture() as graph:
        with pytest.raises(ep.Error, match="num_worst_tokens"):
            normal_dispatch(buffer, own)
        x, ids, _, counts, handle, _ = normal_dispatch(buffer, own, num_worst_tokens=23)
        out, _, event = buffer.combine(x, handle, async_finish=True)
        event.current_stream_wait()
    assert (counts, len(x)) == ([], 23)
    for seed in (7, 8):
        batch = Batch(group, seed, [20, 3])
        own.x[...], own.ids[...] = batch.x, batch.ids
        graph.launch()
        unused = np.full((23 - len(batch.local_ids), TOP_K), -1)
        same(ids, np.concatenate([batch.local_ids, unused]))
        same(out, batch.own_times(batch.copies))
    buffer.destroy()


def test_shapes(spawn):
    programs = (
        lengths_cost_no_kernel_and_no_gather,
        rows_of_any_dtype_and_width,
        an_expert_named_twice_keeps_both_slots,
        an_idle_rank_may_have_fewer_columns,
        routing_by_rank_alone,
        worst_case_rows_in_a_graph_with_no_warm_up,
    )
    spawn(run_all, 2, *programs)


def blocks_of_exchanges(group):
    buffer, batch, launcher, blocks = v1_buffer(group), Batch(group, 9, [99]), Gpu.launcher, []

    def noting(gpu, launch, names):
        blocks.extend([launch.blocks] * (launch.kernel.name in ("dispatch", "combine")))
        return launcher(gpu, launch, names)

    most = min(64, current_gpu().sms - 4)
    with mock.patch.object(Gpu, "launcher", noting):
        deep_ep.Buffer.set_num_sms(2)
        for config in (None, deep_ep.Config(most)):
            x, *_, handle, _ = normal_dispatch(buffer, batch, config=config, num_worst_tokens=99)
            buffer.combine(x, handle, config=config)
    assert blocks == [2, 2, most, most]


def test_each_call_takes_the_sms_of_its_config(spawn):
    spawn(blocks_of_exchanges, 1)
