"""The calls that the GPU has not finished: later ones follow them, and their arrays stay alive."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from .footprints import Footprint
from .libraries import cupy
from .streams import RelaxedCapture
from .waiting import poll_until

# What a stream's earlier calls may keep alive, beyond the latest call's arrays and one more.
MOST_HELD_BYTES = 256 << 20

# Calls that have finished are looked for only after this many bytes, since that takes a while. A
# call adds a sixteenth of it to its own.
_BYTES_BETWEEN_RETIREMENTS = 64 << 20

_PER_THREAD_STREAM = 2  # CUDA's name for a stream that each thread has of its own.


@dataclass(slots=True, eq=False)
class Entry:
    event: Any
    footprint: Footprint
    stream: Any
    held: Any
    allocations: Mapping[int, int]  # The sizes of those behind `held`, by address.
    awaits_host: bool  # It cannot finish until this process has made other ranks' calls.


class _Lane(deque[Entry]):
    """One stream's entries, the oldest first."""

    # At least the bytes that they hold: it counts an allocation for each call that has it.
    most_bytes = 0

    def older_bytes(self) -> int:
        """What would be freed if all calls but the latest were done, without the largest."""
        allocations: dict[int, int] = {}
        for entry in self:
            allocations.update(entry.allocations)
        for address in self[-1].allocations if self else ():
            del allocations[address]
        # The largest may well be a workspace that its owner keeps anyway.
        return sum(allocations.values()) - max(allocations.values(), default=0)


class Timeline:
    """A GPU has one for eager work, and each capture one of its own.

    Attributes:
        is_due: Whether it is time to `retire`.
    """

    def __init__(self) -> None:
        self.is_due, self._recent_bytes = False, 0
        self._lanes: dict[int, _Lane] = {}
        self._spare_events: list[Any] = []
        # Reentrant, since releasing an array can run any destructor. It is never held during a
        # launch, which blocks when the GPU's queue is full.
        self._lock = threading.RLock()

    def order(self, stream: Any, footprint: Footprint) -> None:
        """Makes `stream` wait for the calls on other streams that conflict with `footprint`."""
        if len(self._lanes) == (stream.ptr in self._lanes):
            return
        own = _key(stream)
        with self._lock:
            for key, lane in self._lanes.items():
                if key == own:
                    continue
                for entry in reversed(lane):
                    if entry.footprint.conflicts_with(footprint):
                        stream.wait_event(entry.event)
                        break

    def record(
        self,
        stream: Any,
        footprint: Footprint,
        held: Any,
        allocations: Mapping[int, int],
        awaits_host: bool,
    ) -> None:
        """Notes work that has just been enqueued. Waits if too much memory is held for it."""
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = cupy.cuda.Event(disable_timing=True)
        event.record(stream)
        key, nbytes = _key(stream), sum(allocations.values())
        with self._lock:
            if (lane := self._lanes.get(key)) is None:
                lane = self._lanes[key] = _Lane()
            lane.append(Entry(event, footprint, stream, held, allocations, awaits_host))
            lane.most_bytes += nbytes
            self._recent_bytes += nbytes + _BYTES_BETWEEN_RETIREMENTS // 16
            self.is_due = self._recent_bytes >= _BYTES_BETWEEN_RETIREMENTS or len(self._lanes) > 1
        if lane.most_bytes > MOST_HELD_BYTES and len(lane) > 1:
            self._throttle(lane)

    def retire(self) -> None:
        """Forgets the calls that have finished, and lets go of their arrays."""
        if not self._lanes:
            return
        finished = []  # Destructors run after the lock is released.
        with self._lock, RelaxedCapture():
            self.is_due, self._recent_bytes = False, 0
            for key, lane in [*self._lanes.items()]:
                while lane and lane[0].event.done:
                    finished.append(lane.popleft())
                    self._spare_events.append(finished[-1].event)
                if not lane:
                    del self._lanes[key]

    def _throttle(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                lane.most_bytes = lane.older_bytes()
                if lane.most_bytes <= MOST_HELD_BYTES or any(one.awaits_host for one in lane):
                    lane.most_bytes += sum(lane[-1].allocations.values()) if lane else 0
                    return
                oldest = lane[0]
            poll_until(partial(self._has_retired, lane, oldest))

    def _has_retired(self, lane: _Lane, entry: Entry) -> bool:
        # Its event cannot tell: once any thread has retired it, that serves a later call.
        with self._lock:
            self.retire()
            return not lane or lane[0] is not entry


def _key(stream: Any) -> int:
    return -threading.get_ident() if stream.ptr == _PER_THREAD_STREAM else stream.ptr


@cache
def timeline_of(device: int) -> Timeline:
    return Timeline()
