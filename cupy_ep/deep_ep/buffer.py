"""DeepEP's Buffer: its arguments and its tuples."""

from __future__ import annotations

import sys
from typing import Any

from .. import Dispatched, Error, get_dispatch_layout, ops
from .checks import at_least, dtype_of
from .events import EventHandle, EventOverlap, likely_framework
from .low_latency import Hook, LowLatency
from .natives import Natives
from .normal import Normal
from .operations import Operation
from .sizing import Config, low_latency_bytes


@ops.untraced
class Buffer:
    """Results are arrays of the framework that `x` or `topk_idx` came from.

    `timeout` and `ranks_per_node` are cupy_ep's own, as in its Config.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        timeout: float = 100.0,
        ranks_per_node: int | None = None,
    ) -> None:
        if group is None and comm is None:
            raise TypeError("Buffer needs group or comm, got neither")
        self.num_nvl_bytes = at_least("num_nvl_bytes", num_nvl_bytes, 0)
        self.num_rdma_bytes = at_least("num_rdma_bytes", num_rdma_bytes, 0)
        self.group = comm if group is None else group
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self.explicitly_destroy = explicitly_destroy
        self._natives = Natives(self.group, num_nvl_bytes + num_rdma_bytes, timeout, ranks_per_node)
        self.rank, self.group_size = self._natives.group.rank, self._natives.group.size
        self._normal = Normal(self._natives, num_nvl_bytes)
        self._low_latency = LowLatency(self._natives, enable_shrink)

    def destroy(self) -> None:
        """Collective."""
        self._natives.close()

    def get_comm_stream(self) -> Any:
        """The stream of calls with `async_finish`."""
        stream = self._natives.side_stream
        if likely_framework() == "torch":
            return sys.modules["torch"].cuda.ExternalStream(stream.ptr, self._natives.device)
        return stream

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """For the normal dispatch and combine of shapes that have not been seen yet."""
        Buffer.num_sms = at_least("new_num_sms", new_num_sms, 1)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which here it does on every GPU."""
        return True

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_dispatch_layout(
        self,
        topk_idx: Any,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, EventOverlap]:
        """Tokens per rank, per node (None on one node) and per expert; which rank gets which."""
        ranks = self.group_size, self._natives.ranks_per_node
        with self._natives.operation((topk_idx,), previous_event, async_finish) as (op, event):
            got = get_dispatch_layout(topk_idx, num_experts, *ranks, **op.native)
            per_node = got.tokens_per_node if len(got.tokens_per_node) > 1 else None
            counts = map(op.give, (got.tokens_per_rank, per_node, got.tokens_per_expert))
            return *counts, op.give(got.token_in_rank), event  # type: ignore[return-value]

    def dispatch(
        self,
        x: Any,
        handle: Any = None,
        num_tokens_per_rank: Any = None,
        num_tokens_per_rdma_rank: Any = None,
        is_token_in_rank: Any = None,
        num_tokens_per_expert: Any = None,
        topk_idx: Any = None,
        topk_weights: Any = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, list[int] | None, Any, EventOverlap]:
        """The rows, their local ids and weights, each local expert's count, and a handle."""
        x, scales = x if isinstance(x, tuple) else (x, None)
        arrays = x, scales, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        self._normal.num_sms = Buffer.num_sms
        with self._natives.operation((*arrays, handle), previous_event, async_finish) as (
            op,
            event,
        ):
            if handle is not None:
                if topk_idx is not None or topk_weights is not None:
                    raise ValueError("topk_idx and topk_weights must be None with handle")
                got = self._normal.dispatch_again(op, x, scales, self._normal.route_of(handle))
                return _rows(op, got), None, None, None, None, event
            if topk_idx is None and topk_weights is not None:
                raise ValueError("topk_weights must be None without topk_idx")
            got, counts, handle = self._normal.dispatch(
                op, *arrays, expert_alignment, num_worst_tokens
            )
            ids = (
                None
                if topk_idx is None
                else op.copy(got.topk_idx, dtype_of(op.rows("topk_idx", topk_idx)))
            )
            weights = None if topk_weights is None else got.topk_weights
            return _rows(op, got), op.give(ids), op.give(weights), counts, handle, event

    def combine(
        self,
        x: Any,
        handle: Any,
        topk_weights: Any = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, EventOverlap]:
        """The unweighted sums of the rows and of `topk_weights`."""
        route, weights = self._normal.route_of(handle), None
        arrays = x, topk_weights, bias, handle
        with self._natives.operation(arrays, previous_event, async_finish) as (op, event):
            out = self._normal.combine(op, x, route, bias)
            if topk_weights is not None:
                weights = self._normal.combine_weights(op, topk_weights, route)
            return op.give(out), op.give(weights), event

    def low_latency_dispatch(
        self,
        x: Any,
        topk_idx: Any,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Any = None,
        dispatch_wait_recv_cost_stats: Any = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Any, Any, EventOverlap, Hook | None]:
        """The rows by local expert, their counts, a handle, an event and a hook."""
        cast = {}
        if use_fp8:
            if use_ue8m0 and not round_scale:
                raise ValueError("use_ue8m0 needs round_scale=True")
            scale_format = "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "float32"
            cast = {"quantize": "fp8", "scale_format": scale_format, "scale_order": "column"}
        sizes = num_max_dispatch_tokens_per_rank, num_experts
        counters = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        is_async = _is_async(async_finish, return_recv_hook)
        with self._natives.operation((x, topk_idx, counters), None, is_async) as (op, event):
            got, handle, hook = self._low_latency.dispatch(op, x, topk_idx, *sizes, *counters, cast)
            later = hook if return_recv_hook else hook()
            return _rows(op, got), op.give(got.counts), handle, event, later

    def low_latency_combine(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Any = None,
        combine_wait_recv_cost_stats: Any = None,
    ) -> tuple[Any, EventOverlap, Hook | None]:
        """The weighted sums, an event and a hook."""
        if use_logfmt:
            raise NotImplementedError("use_logfmt is not built: it is lossy, so leave it False")
        handle = self._low_latency.check_handle(handle)
        if zero_copy and handle.y is None:
            raise Error("zero_copy needs the rows in get_next_low_latency_combine_buffer(handle)")
        arrays = (
            handle.y if zero_copy else x,
            topk_idx,
            topk_weights,
            handle,
            out,
            combine_wait_recv_cost_stats,
        )
        is_async = _is_async(async_finish, return_recv_hook)
        with self._natives.operation(arrays, None, is_async) as (op, event):
            out, hook = self._low_latency.combine(op, *arrays)
            return out, event, hook if return_recv_hook else hook()

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Any:
        """Where the experts' outputs go for a combine with `zero_copy`."""
        handle = self._low_latency.check_handle(handle)
        if handle.y is None:
            with self._natives.operation(handle[:1]) as (op, _):
                handle.y = op.give(op.for_native((*handle[0].shape, handle[3]), "bfloat16"))
        return handle.y

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is never anything to clean."""

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """To unmask a rank that is masked is collective."""
        (self._low_latency.mask if mask else self._low_latency.unmask)(rank_to_mask)

    def low_latency_query_mask_buffer(self, mask_status: Any) -> None:
        """Writes 1 for each masked rank. Waits for the GPU."""
        masked = self._low_latency.masked_ranks()
        with self._natives.operation((mask_status,)) as (op, _):
            status = op.take("mask_status", mask_status, (self.group_size,), "int32")
            status[...] = op.from_host([int(rank in masked) for rank in range(self.group_size)])

    def low_latency_clean_mask_buffer(self) -> None:
        """Collective."""
        self._low_latency.unmask(None)


def _rows(op: Operation, got: Dispatched) -> Any:
    return op.give(got.x) if got.scales is None else (op.give(got.x), op.give(got.scales))


def _is_async(async_finish: bool, return_recv_hook: bool) -> bool:
    if async_finish and return_recv_hook:
        raise ValueError("async_finish and return_recv_hook must not both be set")
    return async_finish
