"""DeepEP's low-latency dispatch and combine: the batched layout and an exact reduction."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..buffer import Buffer, Pending
from ..errors import Error
from ..plan.checks import check_array, check_integer
from ..results import Dispatched
from ..runtime.frameworks import Operation
from ..runtime.libraries import cupy
from .natives import Natives

Hook = Callable[[], None]


class Handle(tuple[Any, ...]):
    """(src_info, layout_range, max tokens, hidden, experts), and what the combine needs."""

    lane: Lane
    native: Any
    y: Any = None  # For zero_copy.


class Lane:
    """A native buffer, which has one call in flight at a time."""

    def __init__(self, owner: LowLatency, buffer: Buffer) -> None:
        self.owner, self.buffer = owner, buffer
        self.in_flight: Receive | None = None

    def clear(self) -> None:
        """To receive early costs some overlap and changes no result."""
        if self.in_flight is not None:
            receive, self.in_flight = self.in_flight, None
            receive.enqueue(self.buffer)

    def hook_for(self, receive: Receive) -> Hook:
        self.in_flight = receive
        # Weakly, since a hook that a caller keeps must not pin its call's memory.
        own = weakref.ref(receive)
        return lambda: self.clear() if own() is self.in_flight else None


@dataclass
class Receive:
    """The second half of a call."""

    op: Operation
    pending: Pending[Any]
    phase: str
    waits: Any  # If not None, gets the cycles that were spent on each source.
    finish: Hook | None

    def enqueue(self, buffer: Buffer) -> None:
        with self.op.step():
            if self.waits is not None:
                buffer.statistics(clear=True)
            self.pending.wait()
            if self.waits is not None:
                waited = getattr(buffer.statistics(), f"{self.phase}_wait_ns")
                self.waits += waited * buffer._endpoint.gpu.kilohertz // 1_000_000
            if self.finish:
                self.finish()


class LowLatency:
    def __init__(self, natives: Natives, masks: bool) -> None:
        self._natives, self._masks = natives, masks
        self._lanes: dict[tuple[int, ...], list[Lane]] = {}
        self._named: set[int] = set()

    def dispatch(
        self,
        op: Operation,
        x: Any,
        topk_idx: Any,
        max_tokens: int,
        num_experts: int,
        load: Any,
        waits: Any,
        cast: dict[str, Any],
    ) -> tuple[Dispatched, Handle, Hook]:
        check_array("x", rows := op.view("x", x), (None, None), ("bfloat16",))
        check_array(
            "topk_idx", ids := op.view("topk_idx", topk_idx), (None, None), ("int32", "int64")
        )
        hidden, num_ranks = rows.shape[1], self._natives.group.size
        lane = self._idle_lane((num_experts, ids.shape[1], hidden, max_tokens))
        experts = len(lane.buffer.local_experts)
        load = _counters(op, "cumulative_local_expert_recv_stats", load, experts, "int32")
        waits = _counters(op, "dispatch_wait_recv_cost_stats", waits, num_ranks, "int64")

        got = lane.buffer.empty_dispatched(layout="batched", **cast)
        pending = lane.buffer.start_dispatch(x, topk_idx, out=got, stream=op.stream, **cast)
        tokens, ranges = (
            cupy.empty(got.source.shape, "int32"),
            cupy.empty((experts, num_ranks), "int64"),
        )

        firsts = cupy.arange(0, num_ranks * max_tokens, max_tokens, dtype="int32")[:, None]

        def finish() -> None:
            cupy.remainder(got.source, max_tokens, out=tokens)
            _range_of_source()(got.source[:, None, :], firsts, max_tokens, axis=2, out=ranges)
            if load is not None:
                cupy.add(load, got.counts, out=load)

        handle = Handle((op.give(tokens), op.give(ranges), max_tokens, hidden, num_experts))
        handle.lane, handle.native = lane, got.handle
        return got, handle, lane.hook_for(Receive(op, pending, "dispatch", waits, finish))

    def combine(
        self,
        op: Operation,
        x: Any,
        topk_idx: Any,
        weights: Any,
        handle: Handle,
        out: Any,
        waits: Any,
    ) -> tuple[Any, Hook]:
        lane, config = handle.lane, handle.lane.buffer.config
        choices = handle.native._num_tokens, config.top_k
        check_array("topk_idx", op.view("topk_idx", topk_idx), choices, ("int32", "int64"))
        check_array("topk_weights", op.view("topk_weights", weights), choices, ("float32",))
        waits = _counters(
            op, "combine_wait_recv_cost_stats", waits, self._natives.group.size, "int64"
        )
        # A caller may drop choices between its dispatch and its combine.
        weights = cupy.where(
            op.take("topk_idx", topk_idx) < 0, cupy.float32(0), op.take("topk_weights", weights)
        )
        own = cupy.empty((choices[0], config.hidden), config.dtype) if out is None else None

        lane.clear()
        pending = lane.buffer.start_combine(
            x,
            handle.native,
            topk_weights=weights,
            out=out if own is None else own,
            stream=op.stream,
        )
        hook = lane.hook_for(Receive(op, pending, "combine", waits, None))
        return out if own is None else op.give(own), hook

    def check_handle(self, handle: Any) -> Handle:
        if not isinstance(handle, Handle) or handle.lane.owner is not self:
            raise ValueError(
                "handle must come from this buffer's low_latency_dispatch, got another"
            )
        return handle

    def masked_ranks(self) -> set[int]:
        self._require_masks()
        self._natives.gpu.synchronize("reading the mask")
        if self._natives.group.rank in self._named:
            return set(self._named)
        return self._named.union(*(buffer.masked_ranks for buffer in self._buffers()))

    def mask(self, rank: int) -> None:
        self._require_masks()
        self._named.add(check_integer("rank_to_mask", rank, 0, self._natives.group.size - 1))
        for buffer in self._buffers():
            buffer.mask(self._named)

    def unmask(self, rank: int | None) -> None:
        """One rank, or all. Collective, unless that rank is not masked."""
        masked, is_self = self.masked_ranks(), rank == self._natives.group.rank
        if rank is not None and rank not in masked and not (is_self and masked - self._named):
            return
        self._named = set() if rank is None else self._named - {rank}
        for buffer in self._buffers():
            buffer.reset()
            buffer.mask(self._named)

    def _require_masks(self) -> None:
        if not self._masks:
            raise Error("masks need a buffer that was made with enable_shrink=True")

    def _buffers(self) -> list[Buffer]:
        return [lane.buffer for lanes in self._lanes.values() for lane in lanes]

    def _idle_lane(self, shape: tuple[int, ...]) -> Lane:
        """Never by turns: ranks that replay and ranks that call eagerly must choose alike."""
        if shape not in self._lanes:
            # Both at once: later a rank may be masked, and miss a collective.
            options = {"reduction": "exact", "on_timeout": "mask" if self._masks else "raise"}
            buffers = [self._natives.new_buffer(*shape, forward=False, **options) for _ in range(2)]
            self._lanes[shape] = [Lane(self, buffer) for buffer in buffers]
            for buffer in buffers if self._named else ():
                buffer.mask(self._named)
        lane = min(self._lanes[shape], key=lambda lane: lane.in_flight is not None)
        lane.clear()
        return lane


def _counters(op: Operation, name: str, array: Any, size: int, dtype: str) -> Any:
    if array is not None:
        check_array(name, op.view(name, array), (size,), (dtype,))
    return op.take(name, array)


@cache
def _range_of_source() -> Any:
    """An expert's rows from one rank, as `first << 32 | count`."""
    term = "source < 0 ? 0 : source < first ? 1ll << 32 : source < first + width"
    inputs = "int32 source, int32 first, int32 width"
    return cupy.ReductionKernel(inputs, "int64 rows", term, "a + b", "rows = a", "0", "rows_from")
