"""Programs as DeepEP's callers write them. Each runs on every rank of a gloo process group."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from cupy_ep import deep_ep
from cupy_ep.runtime.libraries import cupy
from tests.host.deep_ep.batches import layout_of as layout_of_any
from tests.host.places import occupy_torch

HIDDEN, EXPERTS, TOP_K, MOST = 512, 16, 4, 32
layout_of = partial(layout_of_any, experts=EXPERTS)


class Batch:
    """All ranks' tokens, from one seed. Small integers, so that sums are exact."""

    def __init__(self, seed, tokens):
        torch.manual_seed(seed)
        self.rank, self.size, total = dist.get_rank(), dist.get_world_size(), sum(tokens)
        self.local = EXPERTS // self.size
        self.all_x = torch.randint(-8, 9, (total, HIDDEN)).to("cuda", torch.bfloat16)
        ids = torch.rand(total, EXPERTS).topk(TOP_K).indices.to(deep_ep.topk_idx_t)
        self.all_ids = ids.masked_fill(torch.rand(ids.shape) < 0.2, -1).cuda()
        self.all_weights = torch.randint(1, 4, ids.shape).to("cuda", torch.float32)
        self.home = torch.repeat_interleave(torch.tensor(tokens)).cuda()
        self.token = torch.cat([torch.arange(count) for count in tokens]).cuda()
        self.x, self.ids, self.weights = (
            whole[self.home == self.rank] for whole in (self.all_x, self.all_ids, self.all_weights)
        )
        self.is_local = self.all_ids // self.local == self.rank
        self.arrives = self.is_local.any(1)

    def scaled_sums(self, without=None):
        """If expert e multiplies by e + 1."""
        factors = self.weights * (self.ids + 1)
        if without is not None:
            factors *= self.ids // self.local != without
        return (self.x.float() * factors.sum(1, keepdim=True)).bfloat16()


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def normal_buffer(**options):
    config, size = deep_ep.Buffer.get_dispatch_config(4), dist.get_world_size()
    hints = config.get_nvl_buffer_size_hint, config.get_rdma_buffer_size_hint
    return deep_ep.Buffer(dist.group.WORLD, *(hint(2 * HIDDEN, size) for hint in hints), **options)


def low_latency_buffer(**options):
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, 4, EXPERTS)
    return deep_ep.Buffer(dist.group.WORLD, 0, hint, low_latency_mode=True, **options)


def normal_round_trip(buffer, batch, **options):
    layout = layout_of(buffer, batch.ids)
    previous = {"previous_event": buffer.capture()} if options else {}
    x, ids, weights, counts, handle, event = buffer.dispatch(
        batch.x,
        topk_idx=batch.ids,
        topk_weights=batch.weights,
        expert_alignment=4,
        **layout,
        **previous,
        **options,
    )
    with event:
        pass
    same(x, batch.all_x[batch.arrives])
    same(ids, torch.where(batch.is_local, batch.all_ids % batch.local, -1)[batch.arrives])
    same(weights, (batch.all_weights * batch.is_local)[batch.arrives])
    exact = torch.bincount(ids[ids >= 0], minlength=batch.local)
    assert counts == ((exact + 3) // 4 * 4).tolist()
    running = torch.bincount(batch.home[batch.arrives], minlength=batch.size).cumsum(0).int()
    same(handle[0][:, batch.rank], running)
    same(handle[-4], running)

    bias = torch.ones_like(batch.x)
    out, summed, event = buffer.combine(
        x, handle, topk_weights=weights + 1, bias=(bias, bias), **options
    )
    if options:
        event.current_stream_wait()
    copies = layout["is_token_in_rank"].sum(1, keepdim=True)
    same(out, batch.x * copies + 2)
    same(summed, batch.weights * (batch.ids >= 0) + copies)
    return handle, layout


def normal_calls_of_any_length():
    buffer = normal_buffer()
    first = Batch(0, [20, 0, 7, 33])
    handle, layout = normal_round_trip(buffer, first)
    assert layout["num_tokens_per_rdma_rank"] is None
    # Past the first buffer's size, on one rank only.
    normal_round_trip(buffer, Batch(1, [5, 1500, 0, 2]), async_finish=True)

    # The first handle still serves: for FP8, and for rows of another width.
    pair = first.x.to(torch.float8_e4m3fn), first.x[:, :4].float().T.contiguous().T
    (x, scales), *nothing, _ = buffer.dispatch(pair, handle=handle)
    assert (x.dtype, nothing) == (torch.float8_e4m3fn, [None] * 4)
    same(x.bfloat16(), first.all_x[first.arrives])
    same(scales, first.all_x[first.arrives, :4].float())
    out, weights, _ = buffer.combine(x.bfloat16()[:, :64], handle)
    same(out, first.x[:, :64] * layout["is_token_in_rank"].sum(1, keepdim=True))
    assert weights is None
    buffer.destroy()


def comm_and_its_stream():
    assert deep_ep.Buffer.is_sm90_compiled()
    deep_ep.Buffer.set_num_sms(2)
    config = deep_ep.Buffer.get_combine_config(4)
    assert config.num_sms == 2
    buffer = deep_ep.Buffer(
        None, config.get_nvl_buffer_size_hint(2 * HIDDEN, 4), comm=dist.group.WORLD
    )
    options = {"async_finish": True, "allocate_on_comm_stream": True, "config": config}
    normal_round_trip(buffer, Batch(2, [20, 3, 7, 33]), **options)
    assert buffer.get_comm_stream().cuda_stream != torch.cuda.current_stream().cuda_stream
    deep_ep.Buffer.set_num_sms(20)
    buffer.destroy()


def results_read_late_on_another_stream():
    """As vLLM overlaps two batches."""
    buffers, reader = (normal_buffer(), low_latency_buffer()), torch.cuda.Stream()
    batches = [Batch(seed, [32, 1, 7, 20]) for seed in range(16, 20)]

    def normal(batch):
        arguments = {"topk_idx": batch.ids, "num_worst_tokens": 128, "async_finish": True}
        x, *_, event = buffers[0].dispatch(batch.x, **arguments, **layout_of(buffers[0], batch.ids))
        event.current_stream_wait()
        return x

    def low_latency(batch):
        return buffers[1].low_latency_dispatch(batch.x, batch.ids, MOST, EXPERTS, use_fp8=False)[0][
            0
        ]

    for dispatch in (normal, low_latency):
        copies = []
        for batch in batches:
            x = dispatch(batch)
            reader.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(reader):
                occupy_torch(torch, 50)
                copies.append(x.clone())
            x.record_stream(reader)
            assert x.untyped_storage().resizable()
            del x
        torch.cuda.synchronize()
        for copy, batch in zip(copies, batches, strict=True):
            to_first_expert = (batch.all_ids == batch.rank * batch.local).any(1)
            rows = batch.all_x[batch.arrives if dispatch is normal else to_first_expert]
            same(copy[: len(rows)], rows)
    for buffer in buffers:
        buffer.destroy()


def pytorch_fills_new_memory_behind_a_fast_host():
    buffer, batch, results = normal_buffer(), Batch(20, [4096] * 4), []
    torch.use_deterministic_algorithms(True)
    for _ in range(30):
        occupy_torch(torch, 1)
        per_rank, _, per_expert, in_rank, event = buffer.get_dispatch_layout(
            batch.ids, EXPERTS, async_finish=True
        )
        x, *_, event = buffer.dispatch(
            batch.x,
            topk_idx=batch.ids,
            num_tokens_per_rank=per_rank,
            num_tokens_per_expert=per_expert,
            is_token_in_rank=in_rank,
            num_worst_tokens=4 * 4096,
            previous_event=event,
            async_finish=True,
        )
        event.current_stream_wait()
        results.append((per_expert, x))
    torch.use_deterministic_algorithms(False)
    rows = batch.all_x[batch.arrives]
    for per_expert, x in results:
        same(per_expert, torch.bincount(batch.ids[batch.ids >= 0], minlength=EXPERTS).int())
        same(x[: len(rows)], rows)
    buffer.destroy()


def routing_by_rank_alone():
    buffer, batch = normal_buffer(), Batch(2, [20, 3, 7, 33])
    x, ids, weights, counts, _, _ = buffer.dispatch(batch.x, **layout_of(buffer, batch.ids))
    same(x, batch.all_x[batch.arrives])
    assert (ids, weights) == (None, None)
    assert counts == torch.bincount(batch.all_ids[batch.is_local] % batch.local).tolist()
    buffer.destroy()


def worst_case_rows_in_a_graph():
    for nodes in (None, 2):
        buffer, tokens = normal_buffer(ranks_per_node=nodes), [20, 3, 7, 32]
        own, graph = Batch(3, tokens), torch.cuda.CUDAGraph()
        if nodes:
            normal_round_trip(buffer, own)
        with torch.cuda.graph(graph):
            layout = layout_of(buffer, own.ids)
            x, ids, _, counts, handle, _ = buffer.dispatch(
                own.x, topk_idx=own.ids, topk_weights=own.weights, num_worst_tokens=128, **layout
            )
            out, _, _ = buffer.combine(x * 2, handle)
        assert (counts, len(x)) == ([], 128)
        assert (layout["num_tokens_per_rdma_rank"] is None) == (nodes is None)
        for seed in (4, 5):
            batch = Batch(seed, tokens)
            own.x.copy_(batch.x)
            own.ids.copy_(batch.ids)
            graph.replay()
            rows = int(batch.arrives.sum())
            same(x[:rows], batch.all_x[batch.arrives])
            assert (ids[rows:] == -1).all()
            same(out, 2 * batch.x * layout["is_token_in_rank"].sum(1, keepdim=True))
        buffer.destroy()


def scale_rows(batch, x):
    factors = batch.rank * batch.local + 1 + torch.arange(batch.local, device="cuda")
    return (x.float() * factors[:, None, None]).bfloat16()


def dequantize(x, scales):
    if scales.dtype == torch.int32:
        exponents = scales.flatten().view(torch.uint8).reshape(*x.shape[:2], -1)
        scales = (exponents.int() << 23).view(torch.float32)
    return x.float() * scales.repeat_interleave(128, dim=-1)


def low_latency_formats():
    buffer, batch = low_latency_buffer(), Batch(6, [32, 0, 7, 20])
    load = torch.zeros(batch.local, dtype=torch.int32, device="cuda")
    waits = torch.zeros(batch.size, dtype=torch.int64, device="cuda")
    formats = [
        {"use_fp8": False},
        {},
        {"round_scale": True},
        {"round_scale": True, "use_ue8m0": True},
    ]
    for number, options in enumerate(formats, 1):
        buffer.clean_low_latency_buffer(MOST, HIDDEN, EXPERTS)
        x, counts, handle, event, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, MOST, EXPERTS, load, waits, async_finish=True, **options
        )
        event.current_stream_wait()
        assert (hook, handle[2:]) == (None, (MOST, HIDDEN, EXPERTS))
        same(load, number * counts)
        if isinstance(x, tuple):
            assert (x[0].dtype, x[1].stride(1)) == (torch.float8_e4m3fn, 1)
            x = dequantize(*x)
        for expert, count in enumerate(counts.tolist()):
            chose = (batch.all_ids == batch.rank * batch.local + expert).any(1)
            tolerance = 0.5 if options == {} else 0
            torch.testing.assert_close(
                x[expert, :count].float(), batch.all_x[chose].float(), rtol=0, atol=tolerance
            )
            same(handle[0][expert, :count], batch.token[chose].int())
            by_source = torch.bincount(batch.home[chose], minlength=batch.size)
            same(handle[1][expert], (by_source.cumsum(0) - by_source) << 32 | by_source)

    def require_wait_for_late_rank(call):
        """Never in a first call, whose compile may make any rank the late one."""
        waits.zero_()
        for _ in range(3):
            time.sleep(0.2 * (batch.rank == 3))
            call()
            torch.cuda.synchronize()
        assert batch.rank == 3 or waits[3] > 10**7

    require_wait_for_late_rank(
        lambda: buffer.low_latency_dispatch(batch.x, batch.ids, MOST, EXPERTS, None, waits)
    )
    y, out = scale_rows(batch, x), torch.empty_like(batch.x)
    arguments = batch.ids, batch.weights, handle
    assert buffer.low_latency_combine(y, *arguments, out=out)[0] is out
    same(out, batch.scaled_sums())
    require_wait_for_late_rank(
        lambda: buffer.low_latency_combine(y, *arguments, combine_wait_recv_cost_stats=waits)
    )
    buffer.get_next_low_latency_combine_buffer(handle)[...] = y
    same(buffer.low_latency_combine(y * 0, *arguments, zero_copy=True)[0], batch.scaled_sums())
    with pytest.raises(NotImplementedError, match="use_logfmt"):
        buffer.low_latency_combine(y, *arguments, use_logfmt=True)
    buffer.destroy()


def two_calls_in_flight():
    buffer, batches = low_latency_buffer(), [Batch(seed, [32, 1, 7, 20]) for seed in (7, 8, 9)]
    started = [
        buffer.low_latency_dispatch(b.x, b.ids, MOST, EXPERTS, use_fp8=False, return_recv_hook=True)
        for b in batches
    ]
    combines = []
    for batch, (x, _, handle, _, hook) in zip(batches, started, strict=True):
        hook()
        y = scale_rows(batch, x)
        combines.append(
            buffer.low_latency_combine(y, batch.ids, batch.weights, handle, return_recv_hook=True)
        )
    for batch, (out, _, hook) in zip(batches, combines, strict=True):
        hook()
        same(out, batch.scaled_sums())
    buffer.destroy()


def a_gemm_in_a_graph_with_no_warm_up():
    buffer, tokens = low_latency_buffer(), [32, 1, 7, 20]
    own, graph = Batch(10, tokens), torch.cuda.CUDAGraph()
    matrices = scale_rows(own, torch.eye(HIDDEN, device="cuda"))
    torch.bmm(matrices, matrices)  # cuBLAS needs its own.
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph):
        # An odd number of calls.
        buffer.low_latency_dispatch(own.x, own.ids, MOST, EXPERTS)
        for _ in range(40):
            x, _, handle, _, _ = buffer.low_latency_dispatch(
                own.x, own.ids, MOST, EXPERTS, use_fp8=False
            )
            out, _, _ = buffer.low_latency_combine(
                torch.bmm(x, matrices), own.ids, own.weights, handle
            )
    workspace = 32 << 20  # cuBLAS's, for the capture's stream.
    assert torch.cuda.memory_allocated() - before < workspace + 10 * x.nbytes, "layers are pinned"
    for seed in (11, 12, 13):
        batch = Batch(seed, tokens)
        for name in ("x", "ids", "weights"):
            getattr(own, name).copy_(getattr(batch, name))
        graph.replay()
        same(out, batch.scaled_sums())
    buffer.destroy()


def asynchronous_layers_share_their_memory_in_a_graph():
    buffer, batch, graph = low_latency_buffer(), Batch(10, [32, 1, 7, 20]), torch.cuda.CUDAGraph()
    before = torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):
        for _ in range(200):
            x, _, handle, event, _ = buffer.low_latency_dispatch(
                batch.x, batch.ids, MOST, EXPERTS, use_fp8=False, async_finish=True
            )
            event.current_stream_wait()
            out, event, _ = buffer.low_latency_combine(
                scale_rows(batch, x), batch.ids, batch.weights, handle, async_finish=True
            )
            event.current_stream_wait()
    assert torch.cuda.memory_reserved() - before < 100 * x.nbytes, "layers are pinned"
    graph.replay()
    same(out, batch.scaled_sums())
    buffer.destroy()


def masks():
    buffer, batch = low_latency_buffer(enable_shrink=True, timeout=3), Batch(14, [32, 1, 7, 20])
    status = torch.ones(batch.size, dtype=torch.int32, device="cuda")

    def expect(masked):
        x, _, handle, _, _ = buffer.low_latency_dispatch(
            batch.x, batch.ids, MOST, EXPERTS, use_fp8=False
        )
        out, _, _ = buffer.low_latency_combine(
            scale_rows(batch, x), batch.ids, batch.weights, handle
        )
        buffer.low_latency_query_mask_buffer(status)
        assert status.tolist() == [rank == masked for rank in range(4)]
        if batch.rank != masked:
            same(out, batch.scaled_sums(without=masked))

    # With every rank masked, each compiles alone: the timeouts below are only about the peers.
    buffer.low_latency_update_mask_buffer(batch.rank, True)
    expect(batch.rank)
    buffer.low_latency_clean_mask_buffer()
    dist.barrier()
    buffer.low_latency_update_mask_buffer(2, True)
    expect(2)
    buffer.low_latency_update_mask_buffer(2, False)
    expect(None)
    if batch.rank != 1:
        expect(1)
    buffer.low_latency_clean_mask_buffer()
    expect(None)
    buffer.destroy()


def cupy_arrays_give_cupy_arrays():
    buffer, batch = low_latency_buffer(), Batch(15, [32, 1, 7, 20])
    x, ids, weights = map(cupy.from_dlpack, (batch.x, batch.ids, batch.weights))
    got, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False)
    y = cupy.from_dlpack(scale_rows(batch, torch.from_dlpack(got)))
    out, _, _ = buffer.low_latency_combine(y, ids, weights, handle)
    assert all(isinstance(array, cupy.ndarray) for array in (got, counts, handle[0], out))
    same(torch.from_dlpack(out), batch.scaled_sums())
    # Most programs never destroy their buffer.


def a_dispatch_runs_beside_work_that_follows_its_event():
    buffer, batch = normal_buffer(), Batch(21, [20, 3, 7, 33])
    normal_round_trip(buffer, batch, async_finish=True)
    arguments = {"topk_idx": batch.ids, **layout_of(buffer, batch.ids), "async_finish": True}
    occupy_torch(torch, 1)
    dist.barrier()
    previous, computed = buffer.capture(), torch.cuda.Event()
    occupy_torch(torch, 3000)
    computed.record()
    x, *_, event = buffer.dispatch(batch.x, previous_event=previous, **arguments)
    buffer.get_comm_stream().synchronize()
    assert not computed.query()
    event.current_stream_wait()
    same(x, batch.all_x[batch.arrives])
    buffer.destroy()


def rows_of_any_dtype():
    buffer, batch = normal_buffer(), Batch(22, [20, 3, 7, 33])
    handle, _ = normal_round_trip(buffer, batch)
    for dtype in (torch.float8_e5m2, torch.float8_e8m0fnu, torch.int8, torch.int32):
        x, *_ = buffer.dispatch(batch.x.view(dtype), handle=handle)
        assert x.dtype == dtype
        same(x.view(torch.bfloat16), batch.all_x[batch.arrives])
    buffer.destroy()


def a_group_apart_from_the_world():
    """As vLLM makes its stateless ones."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore("apart", dist.distributed_c10d._get_default_store())
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, size))
    buffer = deep_ep.Buffer(group, 1 << 26)
    normal_round_trip(buffer, Batch(23, [20, 3, 7, 33]))
    buffer.destroy()


def low_latency_round_trip(buffer, batch):
    x, _, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.ids, MOST, EXPERTS, use_fp8=False)
    return buffer.low_latency_combine(scale_rows(batch, x), batch.ids, batch.weights, handle)[0]


def survivors_of_a_process_that_ends():
    """As vLLM recovers. No rank uses the process group after it."""
    batch = Batch(24, [32, 1, 7, 20])
    buffer = low_latency_buffer(enable_shrink=True, timeout=3)
    # Each rank compiles alone, so that the timeout is only about the rank that ends.
    buffer.low_latency_update_mask_buffer(batch.rank, True)
    low_latency_round_trip(buffer, batch)
    buffer.low_latency_clean_mask_buffer()
    status = torch.empty(batch.size, dtype=torch.int32, device="cuda")
    buffer.low_latency_query_mask_buffer(status)
    occupy_torch(torch, 1)
    torch.cuda.synchronize()
    dist.barrier()
    for _ in range(2 * (batch.rank != 2)):
        out, busy = low_latency_round_trip(buffer, batch), torch.cuda.Event()
        occupy_torch(torch, 500)
        busy.record()
        buffer.low_latency_query_mask_buffer(status)
        assert not busy.query(), "the query has waited for the GPU"
        assert status.tolist() == [0, 0, 1, 0]
        same(out, batch.scaled_sums(without=2))
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_update_mask_buffer(2, True)


def both_interfaces_across_nodes():
    batch = Batch(25, [32, 1, 7, 20])
    buffer = low_latency_buffer(enable_shrink=True, ranks_per_node=2)
    same(low_latency_round_trip(buffer, batch), batch.scaled_sums())
    buffer.low_latency_clean_mask_buffer()
    same(low_latency_round_trip(buffer, batch), batch.scaled_sums())
    buffer.destroy()

    batch = Batch(26, [700, 1, 0, 300])
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, None, 0, 1024, HIDDEN, TOP_K, ranks_per_node=2)
    x, _, weights, handle, _ = buffer.dispatch(
        batch.x, batch.ids, batch.weights, num_experts=EXPERTS, do_expand=True
    )
    out, weights, _ = buffer.combine(x, handle, weights)
    same(out, batch.x * (batch.ids >= 0).sum(1, keepdim=True))
    same(weights, batch.weights * (batch.ids >= 0))
    buffer.destroy()
