"""DeepEP's normal dispatch and combine: the rank layout, for any number of tokens."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import numpy as np

from .. import Buffer, Dispatched, Error
from .checks import at_least, dtype_of
from .natives import Natives
from .operations import Operation
from .sizing import tokens_for

# The native Config's limits, and the bytes of each dtype that it takes.
_MAX_TOKENS, _MAX_TOP_K = 262144, 32
_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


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
        alignment = at_least("expert_alignment", alignment, 1)
        worst = at_least("num_worst_tokens", worst, 0)
        ids, num_experts = self._routing(op, topk_idx, in_rank, per_expert)
        shape = num_experts, ids.shape[1], *_row_format(op, x)

        own_counts = None
        if worst:
            tokens = -(-worst // group.size)
        else:
            if op.is_capturing():
                raise Error(
                    "a dispatch without num_worst_tokens waits for the GPU, so it cannot be part "
                    "of a capture"
                )
            if topk_idx is None and per_expert is not None:
                own_counts = op.take("num_tokens_per_expert", per_expert, (None,)).tolist()
            by_rank = [
                *map(json.loads, group.all_gather(json.dumps([len(ids), own_counts]).encode()))
            ]
            tokens = max(count for count, _ in by_rank)
        buffer = self._buffer_for(shape, tokens)
        if worst and len(ids) > buffer.config.max_tokens:
            raise ValueError(
                f"num_worst_tokens must allow for {len(ids)} tokens from each of {group.size} "
                f"ranks, and be the same on all, got {worst}"
            )
        sizing: dict[str, Any] = {"capacity": worst} if worst else {"sync": True}
        got = buffer.dispatch(
            x, ids, topk_weights, scales=scales, layout="rank", **op.native, **sizing
        )

        counts = []
        if own_counts is not None:
            totals = np.sum([theirs for _, theirs in by_rank], axis=0)
            counts = np.array_split(totals, group.size)[group.rank].tolist()
        elif topk_idx is not None and not worst:
            counts = got.counts.tolist()
        route = Route(self, buffer, got.handle, ids, len(got.source))
        return got, [count + -count % alignment for count in counts], self._handle(op, route, got)

    def dispatch_again(self, op: Operation, x: Any, scales: Any, route: Route) -> Dispatched:
        buffer = self._buffer_like(route, *_row_format(op, x))
        options: dict[str, Any] = {"layout": "rank", "capacity": route.rows, **op.native}
        return buffer.dispatch(x, route.topk_idx, scales=scales, **options)

    def combine(self, op: Operation, x: Any, route: Route, bias: Any = None) -> Any:
        buffer, handle = self._buffer_like(route, *_row_format(op, x)), route.handle
        if buffer is not route.buffer:
            # A handle belongs to one buffer. A byte a token makes one for another.
            stub = op.zeros((len(route.topk_idx), 1), "uint8")
            options: dict[str, Any] = {"layout": "rank", "capacity": route.rows, "scales": stub}
            handle = buffer.dispatch(stub, route.topk_idx, **options, **op.native).handle
        return buffer.combine(x, handle, bias=bias, **op.native)

    def combine_weights(self, op: Operation, weights: Any, route: Route) -> Any:
        """DeepEP sums whole rows of them, so they go home as short rows."""
        weights = op.take("topk_weights", weights, (route.rows, None), "float32")
        top_k = weights.shape[1]
        rows = op.zeros((route.rows, top_k + -top_k % 8), "float32")
        rows[:, :top_k] = weights
        return op.copy(self.combine(op, rows, route)[:, :top_k])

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
            ids = op.take("topk_idx", topk_idx, (None, None), "int32", "int64")
            return op.copy(ids), len(per_expert)
        if in_rank is None:
            raise TypeError("dispatch needs handle, topk_idx or is_token_in_rank, got none of them")
        in_rank = op.take("is_token_in_rank", in_rank, (None, num_ranks), "bool")
        # As if each rank had one expert.
        ids = op.masked(op.xp.broadcast_to(op.arange(num_ranks), in_rank.shape), ~in_rank, -1)
        if num_ranks > _MAX_TOP_K:
            ids = op.sorted_rows(ids)
            if (ids[:, -_MAX_TOP_K - 1] >= 0).any():
                raise ValueError(
                    f"is_token_in_rank must send a token to at most {_MAX_TOP_K} ranks"
                )
        return op.copy(ids[:, -_MAX_TOP_K:]), num_ranks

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
        if buffer is None or buffer.config.max_tokens < min(tokens, _MAX_TOKENS):
            *sizes, dtype = shape
            row_bytes = shape[2] * _ITEM_BYTES[dtype]
            fitting = tokens_for(self._num_nvl_bytes, row_bytes, self._natives.group.size)
            most = (
                fitting if tokens <= fitting else min(1 << (tokens - 1).bit_length(), _MAX_TOKENS)
            )
            buffer = self._natives.new_buffer(*sizes, most, dtype=dtype, num_sms=self.num_sms)
            self._buffers[shape] = buffer
        return buffer

    def _handle(self, op: Operation, route: Route, got: Dispatched) -> tuple[Any, ...]:
        """Callers read the running sum of rows by source: at [0] on one node, else at [-4]."""
        group = self._natives.group
        running = op.copy(op.xp.cumsum(got.source_counts, 0), "int32")
        matrix = op.zeros((group.size, group.size), "int32")
        matrix[:, group.rank] = running
        return op.give(matrix), route, op.give(running), None, None, None


def _row_format(op: Operation, x: Any) -> tuple[int, str]:
    """Quantized rows are combined as bfloat16."""
    rows = op.rows("x", x)
    return rows.shape[1], dtype_of(rows) if dtype_of(rows) in _ITEM_BYTES else "bfloat16"
