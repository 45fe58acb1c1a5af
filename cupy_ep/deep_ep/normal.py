"""DeepEP's normal dispatch and combine: the rank layout, for any number of tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..buffer import Buffer
from ..plan.checks import check_array, check_integer
from ..plan.sizes import (
    ITEM_BYTES,
    MAX_TOKENS,
    MAX_TOP_K,
    TOKEN_DTYPES,
    ceil_div,
    experts_of,
    round_up,
)
from ..results import Dispatched
from ..runtime.communicators import gather
from ..runtime.frameworks import Operation
from ..runtime.libraries import cupy
from .natives import Natives
from .sizing import tokens_for


class Route(NamedTuple):
    """What a handle keeps of its dispatch."""

    owner: Normal
    buffer: Buffer
    handle: Any
    topk_idx: Any
    rows: int


class Normal:
    def __init__(self, natives: Natives, num_nvl_bytes: int) -> None:
        self._natives, self._num_nvl_bytes = natives, num_nvl_bytes
        # The largest so far of each shape. Smaller ones live on in their handles.
        self._buffers: dict[tuple[int, int, int, str], Buffer] = {}
        self.num_sms: int | None = None

    def dispatch(
        self,
        op: Operation,
        x: Any,
        scales: Any,
        in_rank: Any,
        per_expert: Any,
        topk_idx: Any,
        topk_weights: Any,
        alignment: int,
        worst: int,
    ) -> tuple[Dispatched, list[int], tuple[Any, ...]]:
        """Also the counts and the handle. With `worst` rows, the host does not wait."""
        group = self._natives.group
        alignment = check_integer("expert_alignment", alignment, 1, None)
        worst = check_integer("num_worst_tokens", worst, 0, None)
        ids, num_experts = self._routing(op, topk_idx, in_rank, per_expert)
        shape = num_experts, ids.shape[1], *_row_format(op, x)

        own_counts = None
        if worst:
            tokens = ceil_div(worst, group.size)
        else:
            self._natives.gpu.require_no_capture("a dispatch without num_worst_tokens")
            if topk_idx is None and per_expert is not None:
                own_counts = op.take("num_tokens_per_expert", per_expert).get().tolist()
            by_rank = gather(group._comm, "counting tokens", [len(ids), own_counts])
            tokens = max(count for count, _ in by_rank)
        buffer = self._buffer_for(shape, tokens)
        if worst and len(ids) > buffer.config.max_tokens:
            raise ValueError(
                f"num_worst_tokens must allow for {len(ids)} tokens from each of {group.size} "
                f"ranks, and be the same on all, got {worst}"
            )
        sizing: dict[str, Any] = {"capacity": worst} if worst else {"sync": True}
        got = buffer.dispatch(
            x, ids, topk_weights, scales=scales, layout="rank", stream=op.stream, **sizing
        )

        counts = []
        if own_counts is not None:
            local = experts_of(group.rank, group.size, len(own_counts))
            counts = np.sum([theirs for _, theirs in by_rank], axis=0)[local].tolist()
        elif topk_idx is not None and not worst:
            counts = got.counts.get().tolist()
        route = Route(self, buffer, got.handle, ids, len(got.source))
        return got, [round_up(count, alignment) for count in counts], self._handle(op, route)

    def dispatch_again(self, op: Operation, x: Any, scales: Any, route: Route) -> Dispatched:
        buffer = self._buffer_like(route, *_row_format(op, x))
        options: dict[str, Any] = {"layout": "rank", "capacity": route.rows, "stream": op.stream}
        return buffer.dispatch(x, route.topk_idx, scales=scales, **options)

    def combine(self, op: Operation, x: Any, route: Route, bias: Any = None) -> Any:
        buffer, handle = self._buffer_like(route, *_row_format(op, x)), route.handle
        if buffer is not route.buffer:
            # A handle belongs to one buffer. A byte a token makes one for another.
            stub = cupy.zeros((len(route.topk_idx), 1), "uint8")
            options: dict[str, Any] = {"layout": "rank", "capacity": route.rows, "scales": stub}
            handle = buffer.dispatch(stub, route.topk_idx, **options).handle
        return buffer.combine(x, handle, bias=bias, stream=op.stream)

    def combine_weights(self, op: Operation, weights: Any, route: Route) -> Any:
        """DeepEP sums whole rows of them, so they go home as short rows."""
        check_array(
            "topk_weights", op.view("topk_weights", weights), (route.rows, None), ("float32",)
        )
        top_k = weights.shape[1]
        rows = cupy.zeros((route.rows, round_up(top_k, 8)), "float32")
        rows[:, :top_k] = op.take("topk_weights", weights)
        return cupy.ascontiguousarray(self.combine(op, rows, route)[:, :top_k])

    def route_of(self, handle: Any) -> Route:
        route = handle[1] if isinstance(handle, tuple | list) and len(handle) > 1 else None
        if not isinstance(route, Route) or route.owner is not self:
            raise ValueError("handle must come from this buffer's dispatch, got another")
        return route

    def _routing(
        self, op: Operation, topk_idx: Any, in_rank: Any, per_expert: Any
    ) -> tuple[Any, int]:
        """The ids, as a copy that a handle can keep, and the number of experts."""
        num_ranks = self._natives.group.size
        if topk_idx is not None:
            if per_expert is None:
                raise TypeError("dispatch needs num_tokens_per_expert with topk_idx, got None")
            check_array("topk_idx", op.view("topk_idx", topk_idx), (None, None), ("int32", "int64"))
            return op.take("topk_idx", topk_idx).copy(), len(per_expert)
        if in_rank is None:
            raise TypeError("dispatch needs handle, topk_idx or is_token_in_rank, got none of them")
        check_array(
            "is_token_in_rank", op.view("is_token_in_rank", in_rank), (None, num_ranks), ("bool",)
        )
        # As if each rank had one expert.
        ids = cupy.where(op.take("is_token_in_rank", in_rank), cupy.arange(num_ranks), -1)
        if num_ranks > MAX_TOP_K:
            ids.sort(axis=1)
            if (ids[:, -MAX_TOP_K - 1] >= 0).any():
                raise ValueError(f"is_token_in_rank must send a token to at most {MAX_TOP_K} ranks")
        return ids[:, -MAX_TOP_K:].copy(), num_ranks

    def _buffer_like(self, route: Route, hidden: int, dtype: str) -> Buffer:
        config = route.buffer.config
        if (hidden, dtype) == (config.hidden, config.dtype):
            return route.buffer
        return self._buffer_for(
            (config.num_experts, config.top_k, hidden, dtype), config.max_tokens
        )

    def _buffer_for(self, shape: tuple[int, int, int, str], tokens: int) -> Buffer:
        """All ranks ask for the same, so they all grow in the same call."""
        buffer = self._buffers.get(shape)
        if buffer is None or buffer.config.max_tokens < min(tokens, MAX_TOKENS):
            *sizes, dtype = shape
            row_bytes = shape[2] * ITEM_BYTES[dtype]
            fitting = tokens_for(self._num_nvl_bytes, row_bytes, self._natives.group.size)
            most = fitting if tokens <= fitting else min(1 << (tokens - 1).bit_length(), MAX_TOKENS)
            buffer = self._natives.new_buffer(*sizes, most, dtype=dtype, num_sms=self.num_sms)
            self._buffers[shape] = buffer
        return buffer

    def _handle(self, op: Operation, route: Route) -> tuple[Any, ...]:
        """Callers read the running sum of rows by source: at [0] on one node, else at [-4]."""
        geometry, rank = route.buffer._endpoint.geometry, self._natives.group.rank
        first = geometry.routing_offsets["spans"] // 4
        spans = route.handle._routing[first : first + 2 * geometry.num_ranks]
        running = spans[::2] + spans[1::2]
        matrix = cupy.zeros((geometry.num_ranks,) * 2, "int32")
        matrix[:, rank] = running
        return op.give(matrix), route, op.give(running), None, None, None


def _row_format(op: Operation, x: Any) -> tuple[int, str]:
    """Quantized rows are combined as bfloat16."""
    view = op.view("x", x)
    check_array("x", view, (None, None), (view.dtype,))
    return view.shape[1], view.dtype if view.dtype in TOKEN_DTYPES else "bfloat16"
