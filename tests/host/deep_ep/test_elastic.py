"""V2's ElasticBuffer."""

import ml_dtypes
import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import deep_ep
from tests.host.support import to_gpu, to_host

from .batches import (
    BFLOAT16,
    EXPERTS,
    HIDDEN,
    TOP_K,
    Batch,
    run_all,
    same,
    without_new_kernels,
    without_the_group,
)

ALIGNMENT = 4


def elastic_buffer(group, **options):
    sizes = {"num_max_tokens_per_rank": 32, "hidden": HIDDEN, "num_topk": TOP_K}
    buffer = deep_ep.ElasticBuffer(group, **sizes, **options)
    assert (buffer.rank_idx, buffer.num_ranks) == (group.rank, group.size)
    return buffer


def dispatch(buffer, batch, **options):
    options = {"num_experts": EXPERTS, "expert_alignment": ALIGNMENT} | options
    *got, event = buffer.dispatch(batch.x, batch.ids, batch.weights, **options)
    with event:
        return got


def expanded(batch, values):
    """Where each expert's rows are, and what they hold of `values`: one for each token."""
    aligned = batch.counts + -batch.counts % ALIGNMENT
    for expert, (first, count) in enumerate(
        zip(aligned.cumsum() - aligned, batch.counts, strict=True)
    ):
        yield slice(first, first + count), values(expert)[batch.chose(expert)]


def round_trip(buffer, batch, *, do_expand, **options):
    x, ids, weights, handle = dispatch(buffer, batch, do_expand=do_expand, **options)
    aligned, waits = batch.counts + -batch.counts % ALIGNMENT, options.get("do_cpu_sync", True)
    same(handle.psum_num_recv_tokens_per_scaleup_rank, batch.source_ends)
    same(handle.num_unaligned_recv_tokens_per_expert, batch.counts)
    same(
        handle.psum_num_recv_tokens_per_expert,
        aligned.cumsum() - do_expand * (aligned - batch.counts),
    )
    same(handle.topk_idx, batch.all_ids[batch.is_own])
    assert handle.num_recv_tokens_per_expert_list == (aligned.tolist() if waits else [])

    arrivals = batch.size * handle.num_max_tokens_per_rank
    if do_expand:
        assert ids is None
        assert len(x) == aligned.sum() if waits else len(x) >= arrivals * TOP_K
        first = batch.rank * batch.local
        for rows, wanted in expanded(batch, lambda _: batch.all_x):
            same(x[rows], wanted)
        for rows, wanted in expanded(
            batch, lambda expert: (batch.all_weights * (batch.all_ids == first + expert)).sum(1)
        ):
            same(weights[rows], wanted)
    else:
        count = batch.source_ends[-1]
        assert len(x) == (count if waits else arrivals)
        same(x[:count], batch.all_x[batch.arrives])
        same(ids[:count], batch.local_ids)

    bias = to_gpu(np.ones(batch.x.shape, BFLOAT16))
    is_async = {"async_with_compute_stream": options.get("async_with_compute_stream", False)}
    out, home_weights, event = buffer.combine(x, handle, weights, bias, **is_async)
    with event(release_handle=True):
        pass
    assert event.event is None
    same(out, batch.own_times((batch.all_ids >= 0).sum(1) if do_expand else batch.copies) + 1)
    same(home_weights, (batch.all_weights * (batch.all_ids >= 0))[batch.is_own])
    return handle


def both_layouts_with_and_without_the_wait(group):
    buffer = elastic_buffer(group)
    assert buffer.num_bytes == buffer.get_buffer_size_hint(group, 32, HIDDEN, TOP_K)
    with without_the_group(group):
        for do_expand in (False, True):
            long = Batch(group, 0, [300, 270])
            round_trip(buffer, long, do_expand=do_expand, num_max_tokens_per_rank=512)
            round_trip(buffer, Batch(group, 1, [9, 32]), do_expand=do_expand, do_cpu_sync=False)
            with without_new_kernels():
                for most in (1, 16):
                    options = {"num_max_tokens_per_rank": most, "async_with_compute_stream": True}
                    batch = Batch(group, 2, [most, 0])
                    round_trip(buffer, batch, do_expand=do_expand, do_cpu_sync=False, **options)
    buffer.destroy()


def one_reduction(group):
    buffer = elastic_buffer(group, allow_multiple_reduction=False)
    batch = Batch(group, 3, [20, 7])
    x, _, _, handle = dispatch(buffer, batch, do_expand=True)
    y = np.random.default_rng(0).normal(size=(EXPERTS, len(batch.all_x), HIDDEN)).astype(BFLOAT16)
    rows = np.zeros(x.shape, BFLOAT16)
    for place, values in expanded(batch, lambda expert: y[batch.rank * batch.local + expert]):
        rows[place] = values
    terms = y[batch.all_ids.T, np.arange(len(batch.all_x))] * (batch.all_ids.T >= 0)[..., None]
    expected = sum(terms.astype("float32")).astype(BFLOAT16)[batch.is_own]
    same(buffer.combine(to_gpu(rows), handle)[0], expected)
    buffer.destroy()


def a_cached_handle_with_fp8(group):
    buffer, batch = elastic_buffer(group), Batch(group, 4, [20, 7])
    handle = round_trip(buffer, batch, do_expand=True)
    scales, load = batch.all_x[:, :2].astype("float32"), to_gpu(np.ones(batch.local, "int32"))
    fp8 = batch.all_x[batch.is_own].astype(ml_dtypes.float8_e4m3fn)
    (x, got_scales), ids, weights, again, _ = buffer.dispatch(
        (to_gpu(fp8), to_gpu(scales[batch.is_own])),
        cumulative_local_expert_recv_stats=load,
        handle=handle,
        do_expand=True,
        do_zero_padding=True,
        use_tma_aligned_col_major_sf=True,
    )
    assert (ids, weights, again, got_scales.strides[0]) == (None, None, handle, 4)
    same(load, batch.counts + 1)
    for got, values in (x, batch.all_x), (got_scales, scales):
        expected = np.zeros((handle.num_expanded_tokens, values.shape[1]))
        for rows, wanted in expanded(batch, lambda _, values=values: values):
            expected[rows] = wanted
        same(to_host(got), expected)
    with pytest.raises(ValueError, match="expert_alignment must be the handle's, 4, got 8"):
        buffer.dispatch(batch.x, handle=handle, expert_alignment=8)
    buffer.destroy()


def a_cached_handle_in_the_other_layout(group):
    buffer, batch = elastic_buffer(group), Batch(group, 4, [20, 7])
    for do_expand in (False, True):
        *_, handle = dispatch(buffer, batch, do_expand=not do_expand)
        x, _, _, other, _ = buffer.dispatch(batch.x, handle=handle, do_expand=do_expand)
        copies = (batch.all_ids >= 0).sum(1) if do_expand else batch.copies
        same(buffer.combine(x, other)[0], batch.own_times(copies))
        wanted = dispatch(buffer, batch, do_expand=do_expand)[-1]
        same(other.psum_num_recv_tokens_per_expert, wanted.psum_num_recv_tokens_per_expert.get())
        assert other.num_recv_tokens_per_expert_list == wanted.num_recv_tokens_per_expert_list
    buffer.destroy()


def a_graph_with_no_warm_up(group):
    buffer, own = elastic_buffer(group), Batch(group, 5, [20, 3])
    with ep.capture() as graph:
        previous = {"previous_event": buffer.capture(), "async_with_compute_stream": True}
        x, _, _, handle = dispatch(buffer, own, do_expand=True, do_cpu_sync=False, **previous)
        out, _, _ = buffer.combine(x, handle)
    for seed in (6, 7):
        batch = Batch(group, seed, [20, 3])
        own.x[...], own.ids[...] = batch.x, batch.ids
        graph.launch()
        same(out, batch.own_times((batch.all_ids >= 0).sum(1)))
        same(handle.topk_idx, batch.all_ids[batch.is_own])
    buffer.destroy()


def ranks_with_different_columns(group):
    buffer = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=4, hidden=HIDDEN)
    x, ids = to_gpu(np.ones((4, HIDDEN), BFLOAT16)), to_gpu(np.array([[5, 6, 7]] * 4))
    if group.rank:
        x, ids = x[:0], ids[:0, :1]
    options = {"num_experts": EXPERTS, "do_expand": True, "do_cpu_sync": False}
    rows, _, _, handle, _ = buffer.dispatch(x, ids, **options)
    same(buffer.combine(rows, handle)[0], np.full(x.shape, 3))
    assert handle.topk_idx.shape == ids.shape
    buffer.destroy()


def an_expert_named_twice_has_one_slot(group):
    buffer, x = elastic_buffer(group), to_gpu(np.ones((1, HIDDEN), BFLOAT16))
    choices = to_gpu(np.array([[7, 7]])), to_gpu(np.array([[1, 2]], "float32"))
    _, ids, weights, handle, _ = buffer.dispatch(x, *choices, num_experts=EXPERTS)
    same(ids, np.tile([3, -1], (2 * group.rank, 1)))
    same(weights, np.tile([3, 0], (2 * group.rank, 1)))
    assert handle.num_recv_tokens_per_expert_list == [0, 0, 0, 2 * group.rank]
    buffer.destroy()


def test_calls(spawn):
    programs = (
        both_layouts_with_and_without_the_wait,
        one_reduction,
        ranks_with_different_columns,
        an_expert_named_twice_has_one_slot,
        a_cached_handle_with_fp8,
        a_cached_handle_in_the_other_layout,
        a_graph_with_no_warm_up,
    )
    spawn(run_all, 2, *programs)
