"""Refused calls, dropped rows and lost ranks."""

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.plan.codes import Loss
from tests.host.support import to_gpu

from .batches import (
    EXPERTS,
    MOST,
    Batch,
    low_latency_round_trip,
    normal_dispatch,
    run_all,
    same,
    synchronize,
    v1_buffer,
    without_the_group,
)

# No wait in these tests may last until this timeout, which would end pytest's patience first.
FOREVER = 3600


def one_ranks_refusal_reaches_the_other(group):
    batch = Batch(group, 0, [9, 12])
    buffer = v1_buffer(group, timeout=FOREVER)
    error = (ep.ConfigMismatchError, "refused") if group.rank else (ValueError, "expert_alignment")
    with pytest.raises(error[0], match=error[1]):
        normal_dispatch(buffer, batch, expert_alignment=group.rank)

    if group.rank:
        buffer.low_latency_dispatch(batch.x, batch.ids, MOST, EXPERTS)
    else:
        with pytest.raises(ValueError, match="x must have at most 2 rows"):
            buffer.low_latency_dispatch(batch.x, batch.ids, 2, EXPERTS)
    synchronize()
    with pytest.raises(ep.ConfigMismatchError, match="refused"):
        buffer.low_latency_dispatch(batch.x, batch.ids, MOST, EXPERTS)
    buffer.destroy()


def dropped_rows_are_an_error(group):
    buffer, batch = v1_buffer(group, timeout=FOREVER), Batch(group, 1, [9, 12])
    x, *_, handle, _ = normal_dispatch(buffer, batch, num_worst_tokens=2)
    with pytest.raises(ep.CapacityError, match=f"num_worst_tokens={batch.arrives.sum()}"):
        buffer.combine(x, handle)
    # All ranks have refused the same call, so they are still in step.
    same(normal_dispatch(buffer, batch)[0], batch.all_x[batch.arrives])
    buffer.destroy()


def an_idle_rank_hears_of_dropped_rows(group):
    buffer, batch = v1_buffer(group, timeout=FOREVER), Batch(group, 1, [12, 0])
    x, *_, handle, _ = normal_dispatch(buffer, batch, num_worst_tokens=2)
    with pytest.raises(ep.CapacityError):
        buffer.combine(x, handle)
    buffer.destroy()


def a_layout_may_be_tried_again(group):
    buffer, batch = v1_buffer(group, timeout=FOREVER), Batch(group, 1, [9, 12])
    if group.rank:
        with pytest.raises(TypeError, match="topk_idx"):
            buffer.get_dispatch_layout(batch.weights, EXPERTS)
    same(normal_dispatch(buffer, batch)[0], batch.all_x[batch.arrives])
    buffer.destroy()


def ranks_combine_different_dtypes(group):
    buffer = v1_buffer(group, timeout=FOREVER)
    x, *_, handle, _ = normal_dispatch(buffer, Batch(group, 1, [9, 12]))
    buffer.combine(x.view("float16") if group.rank else x, handle)
    synchronize()
    with pytest.raises(ep.ConfigMismatchError):
        buffer.combine(x, handle)
    buffer.destroy()


def a_combine_names_an_expert_that_was_not_sent(group):
    buffer, batch = v1_buffer(group, timeout=FOREVER), Batch(group, 1, [1, 1], top_k=1)
    sent, other = (to_gpu(np.array([[expert]])) for expert in (2, 5))
    x, _, handle, *_ = buffer.low_latency_dispatch(batch.x, sent, MOST, EXPERTS, use_fp8=False)
    buffer.low_latency_combine(x, other, batch.weights, handle)
    synchronize()
    with pytest.raises(ep.RoutingError, match="only experts that its dispatch did, got 5"):
        buffer.low_latency_combine(x, sent, batch.weights, handle)
    buffer.destroy()


def test_refusals(spawn):
    programs = (
        dropped_rows_are_an_error,
        an_idle_rank_hears_of_dropped_rows,
        a_layout_may_be_tried_again,
        ranks_combine_different_dtypes,
        a_combine_names_an_expert_that_was_not_sent,
        one_ranks_refusal_reaches_the_other,
    )
    spawn(run_all, 2, *programs)


def masking_buffer(group, batch, timeout):
    """Each rank has compiled its kernels alone, so that a timeout is only about its peers."""
    buffer = v1_buffer(group, enable_shrink=True, timeout=timeout)
    buffer.low_latency_update_mask_buffer(group.rank, True)
    expect(buffer, batch, masked=group.rank)
    buffer.low_latency_clean_mask_buffer()
    synchronize()
    group.all_gather(b"")
    return buffer


def expect(buffer, batch, masked):
    out, status = low_latency_round_trip(buffer, batch), to_gpu(np.full(batch.size, 7, "int32"))
    buffer.low_latency_query_mask_buffer(status)
    assert status.tolist() == [rank == masked for rank in range(batch.size)]
    if batch.rank != masked:
        same(out, batch.scaled_sums(without=masked))


def ranks_come_back(group):
    batch = Batch(group, 2, [MOST, 5, 9, 1][: group.size])
    buffer = masking_buffer(group, batch, FOREVER)
    with without_the_group(group):
        expect(buffer, batch, None)
        buffer.low_latency_update_mask_buffer(1, True)
        expect(buffer, batch, 1)
        buffer.low_latency_update_mask_buffer(1, False)
        buffer.low_latency_update_mask_buffer(0, False)
        expect(buffer, batch, None)
        # The rank that skips these calls cleans at once, and so tells the others not to wait.
        for _ in range(3 * (group.rank != 1)):
            expect(buffer, batch, 1)
        for _ in range(2):
            buffer.low_latency_clean_mask_buffer()
        expect(buffer, batch, None)
    buffer.destroy()


def a_clean_on_all_ranks_mends_lone_ones(group):
    batch = Batch(group, 2, [MOST, 5, 9, 1][: group.size])
    buffer = masking_buffer(group, batch, 3)
    for _ in range(3 * (group.rank == 1)):
        buffer.low_latency_clean_mask_buffer()
    low_latency_round_trip(buffer, batch).get()
    group.all_gather(b"")
    buffer.low_latency_clean_mask_buffer()
    expect(buffer, batch, None)
    buffer.destroy()


def survivors_go_on(group):
    """As vLLM recovers, from a rank that leaves before its first call."""
    batch = Batch(group, 3, [MOST, 5, 9, 1][: group.size])
    buffer = masking_buffer(group, batch, 3)
    if group.rank == 1:
        return
    with without_the_group(group):
        expect(buffer, batch, 1)
        for rank in range(group.size):
            buffer.low_latency_update_mask_buffer(rank, rank == 1)
        expect(buffer, batch, 1)
        buffer.get_local_buffer_tensor("int8", use_rdma_buffer=True)[:1] = 0
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_update_mask_buffer(1, True)
        status = to_gpu(np.zeros(group.size, "int32"))
        with ep.capture() as graph:
            buffer.low_latency_query_mask_buffer(status)
        graph.launch()
        assert status.tolist() == [rank == 1 for rank in range(group.size)]
        expect(buffer, batch, 1)
        assert buffer._arenas[0].endpoint.status.lost[1] == Loss.NAMED, "it was awaited again"
        buffer.destroy()


def test_masks(spawn):
    programs = ranks_come_back, a_clean_on_all_ranks_mends_lone_ones, survivors_go_on
    spawn(run_all, 4, *programs)
