"""DeepEP's low-latency dispatch and combine: the batched layout and an exact reduction."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import Buffer, Dispatched, Error, Pending, ops
from .checks import at_least
from .natives import Natives
from .operations import Operation
from .sizing import LOW_LATENCY_OPTIONS

Hook = Callable[[], None]


class Handle(tuple[Any, ...]):
    """(src_info, layout_range, max tokens, hidden, experts), and what the combine needs."""

    lane: Lane
    native: Any
    choices: tuple[int, int]  # The shape of its topk_idx.
    y: Any = None  # For zero_copy.


class Lane:
    """A native buffer, which has one call in flight at a time."""

    def __init__(self, owner: LowLatency, buffer: Buffer) -> None:
        self.owner, self.buffer = owner, buffer
        self.in_flight: Receive | None = None

    @ops.untraced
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
    kilohertz: int
    finish: Hook | None

    def enqueue(self, buffer: Buffer) -> None:
        with self.op.step():
            if self.waits is not None:
                buffer.statistics(clear=True, stream=self.op.stream)
            self.pending.wait()
            if self.waits is not None:
                waited = getattr(buffer.statistics(stream=self.op.stream), f"{self.phase}_wait_ns")
                self.waits += self.op.take("waits", waited, (None,)) * self.kilohertz // 1_000_000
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
        rows, ids = op.rows("x", x, "bfloat16"), op.rows("topk_idx", topk_idx, "int32", "int64")
        hidden, num_ranks = rows.shape[1], self._natives.group.size
        lane = self._idle_lane((num_experts, ids.shape[1], hidden, max_tokens))
        experts = len(lane.buffer.local_experts)
        load = _counters(op, "cumulative_local_expert_recv_stats", load, experts, "int32")
        waits = _counters(op, "dispatch_wait_recv_cost_stats", waits, num_ranks, "int64")

        got = lane.buffer.empty_dispatched(layout="batched", allocator=op.for_native, **cast)
        pending = lane.buffer.start_dispatch(x, topk_idx, out=got, **op.native, **cast)
        tokens = op.empty(tuple(got.source.shape), "int32")
        ranges = op.empty((experts, num_ranks), "int64")

        def finish() -> None:
            op.xp.remainder(got.source, max_tokens, out=tokens)
            _write_ranges(op, got.source, max_tokens, ranges)
            if load is not None:
                op.xp.add(load, got.counts, out=load)

        handle = Handle((op.give(tokens), op.give(ranges), max_tokens, hidden, num_experts))
        handle.lane, handle.native, handle.choices = lane, got.handle, tuple(ids.shape)
        receive = Receive(op, pending, "dispatch", waits, self._natives.kilohertz, finish)
        return got, handle, lane.hook_for(receive)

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
        ids = op.take("topk_idx", topk_idx, handle.choices, "int32", "int64")
        weights = op.take("topk_weights", weights, handle.choices, "float32")
        waits = _counters(
            op, "combine_wait_recv_cost_stats", waits, self._natives.group.size, "int64"
        )
        # A caller may drop choices between its dispatch and its combine.
        weights = op.masked(weights, ids < 0, 0)
        shape = handle.choices[0], config.hidden
        sums = op.for_native(shape, config.dtype) if out is None else out

        lane.clear()
        pending = lane.buffer.start_combine(
            x, handle.native, topk_weights=weights, out=sums, **op.native
        )
        hook = lane.hook_for(Receive(op, pending, "combine", waits, self._natives.kilohertz, None))
        return op.give(sums) if out is None else out, hook

    def check_handle(self, handle: Any) -> Handle:
        if not isinstance(handle, Handle) or handle.lane.owner is not self:
            raise ValueError(
                "handle must come from this buffer's low_latency_dispatch, got another"
            )
        return handle

    def masked_ranks(self) -> set[int]:
        self._require_masks()
        # Masking these again changes nothing, and waits for the GPU.
        for buffer in self._buffers():
            buffer.mask(self._named)
        if self._natives.group.rank in self._named:
            return set(self._named)
        return self._named.union(*(buffer.masked_ranks for buffer in self._buffers()))

    def mask(self, rank: int) -> None:
        self._require_masks()
        if (rank := at_least("rank_to_mask", rank, 0)) >= (size := self._natives.group.size):
            raise ValueError(f"rank_to_mask must be from 0 to {size - 1}, got {rank}")
        self._named.add(rank)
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
            options = LOW_LATENCY_OPTIONS | {"on_timeout": "mask" if self._masks else "raise"}
            buffers = [self._natives.new_buffer(*shape, forward=False, **options) for _ in range(2)]
            self._lanes[shape] = [Lane(self, buffer) for buffer in buffers]
            for buffer in buffers if self._named else ():
                buffer.mask(self._named)
        lane = min(self._lanes[shape], key=lambda lane: lane.in_flight is not None)
        lane.clear()
        return lane


def _counters(op: Operation, name: str, array: Any, size: int, dtype: str) -> Any:
    return None if array is None else op.take(name, array, (size,), dtype)


def _write_ranges(op: Operation, source: Any, max_tokens: int, ranges: Any) -> None:
    """Each expert's rows from each rank, as `first << 32 | count`."""
    experts, rows = source.shape
    # Sources rise within an expert. With -1 as the largest, and the experts apart, all rise.
    apart = op.arange(experts * (rows + 1), rows + 1)[:, None]
    rising = (source % (rows + 1) + apart).reshape(-1)
    edges = op.xp.searchsorted(rising, apart + op.arange(rows + 1, max_tokens))
    firsts = edges[:, :-1] - edges[:, :1]
    op.xp.bitwise_or(firsts << 32, edges[:, 1:] - edges[:, :-1], out=ranges)
