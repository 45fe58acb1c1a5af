"""The calls that the GPU has not finished: later ones follow them, and their arrays stay alive."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from .footprints import Footprint
from .libraries import cupy
from .streams import RelaxedCapture
from .waiting import poll_until

# What a stream's earlier calls may keep alive, beyond the latest call's arrays and one more.
MOST_HELD_BYTES = 256 << 20

# Looking for finished calls takes a while, so it is done only after this many bytes. Each call adds
# a fixed amount to its own, so that small ones are retired too.
_BYTES_BETWEEN_RETIREMENTS = 64 << 20
_BYTES_OF_A_CALL = _BYTES_BETWEEN_RETIREMENTS // 64

_PER_THREAD_STREAM = 2  # CUDA's name for a stream that each thread has of its own.


class Allocations(dict[int, int]):
    """Sizes by address, and their sum."""

    __slots__ = ("nbytes",)

    def __init__(self, sizes: Iterable[tuple[int, int]]) -> None:
        super().__init__(sizes)
        self.nbytes = sum(self.values())


NO_ALLOCATIONS = Allocations(())

# The event after a call, then the arguments of `record`. A class would cost each call 0.5 µs.
Entry = tuple[Any, Any, Footprint, Any, Allocations, bool]


class _Lane:
    """One stream's entries, in the order of their events."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # At least the bytes that they hold: it counts an allocation for each call that has it.
        self.most_bytes = 0

    def pop_finished(self) -> list[Entry]:
        count = bisect_left(self.entries, True, key=lambda entry: not entry[0].done)
        finished, self.entries = self.entries[:count], self.entries[count:]
        return finished

    def has_room(self) -> bool:
        """Also true if waiting cannot help, since its entries await calls not yet made."""
        allocations: dict[int, int] = {}
        latest = NO_ALLOCATIONS
        for *_, latest, _ in self.entries:
            allocations.update(latest)
        self.most_bytes = sum(allocations.values())
        older = [size for address, size in allocations.items() if address not in latest]
        # The largest may well be a workspace that its owner keeps anyway.
        return sum(older) - max(older, default=0) <= MOST_HELD_BYTES or any(
            awaits_host for *_, awaits_host in self.entries
        )


class Timeline:
    """A GPU has one for eager work, and each capture one of its own.

    Attributes:
        is_due: Whether it is time to `retire`.
    """

    def __init__(self) -> None:
        self.is_due, self._all_bytes, self._due_at = False, 0, _BYTES_BETWEEN_RETIREMENTS
        self._lanes: dict[int, _Lane] = {}
        self._spare_events: list[Any] = []
        # Reentrant, since releasing an array can run any destructor. It is never held during a
        # launch, which blocks when the GPU's queue is full.
        self._lock = threading.RLock()

    def order(self, stream: Any, footprint: Footprint) -> None:
        """Makes `stream` wait for the calls on other streams that conflict with `footprint`."""
        # No other stream has calls under way: there is no lane, or only this one's.
        if len(self._lanes) == (stream.ptr in self._lanes):
            return
        own = _key(stream.ptr)
        with self._lock:
            for key, lane in self._lanes.items():
                if key == own:
                    continue
                for event, _, earlier, *_ in reversed(lane.entries):
                    if earlier.conflicts_with(footprint):
                        stream.wait_event(event)
                        break

    def record(
        self,
        stream: Any,
        footprint: Footprint,
        held: Any,
        allocations: Allocations,
        awaits_host: bool,
    ) -> None:
        """Notes work that has just been enqueued. Waits if too much memory is held for it.

        Args:
            allocations: Those behind `held`.
            awaits_host: The work cannot finish until this process has made other ranks' calls.
        """
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = cupy.cuda.Event(disable_timing=True)
        key, lanes, nbytes = _key(stream.ptr), self._lanes, allocations.nbytes
        while True:
            earlier_bytes = self._all_bytes
            event.record(stream)
            with self._lock:
                # Otherwise another thread's entry came between, perhaps with a later event.
                if self._all_bytes == earlier_bytes:
                    if (lane := lanes.get(key)) is None:
                        lane = lanes[key] = _Lane()
                    lane.entries.append((event, stream, footprint, held, allocations, awaits_host))
                    lane.most_bytes += nbytes
                    self._all_bytes += nbytes + _BYTES_OF_A_CALL
                    self.is_due = self._all_bytes >= self._due_at or len(lanes) > 1
                    break
        if lane.most_bytes > MOST_HELD_BYTES and len(lane.entries) > 1:
            poll_until(partial(self._has_room, lane))

    def retire(self) -> None:
        """Forgets the calls that have finished, and lets go of their arrays."""
        if not self._lanes:
            return
        finished = []
        with RelaxedCapture():
            with self._lock:
                self.is_due, self._due_at = False, self._all_bytes + _BYTES_BETWEEN_RETIREMENTS
                for key, lane in [*self._lanes.items()]:
                    finished += lane.pop_finished()
                    if not lane.entries:
                        del self._lanes[key]
                self._spare_events += [entry[0] for entry in finished]
            # The arrays' destructors run here: outside the lock, and harmless to any capture.
            finished.clear()

    def _has_room(self, lane: _Lane) -> bool:
        self.retire()
        with self._lock:
            return lane.has_room()


def _key(stream: int) -> int:
    return -threading.get_ident() if stream == _PER_THREAD_STREAM else stream


@cache
def timeline_of(device: int) -> Timeline:
    return Timeline()
