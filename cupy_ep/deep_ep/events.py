"""DeepEP's events, on the current stream of the caller's framework."""

from __future__ import annotations

import sys
from typing import Any

from .. import Error, ops
from .operations import current_stream, load_cupy


def likely_framework() -> str:
    """For a call that has no array to go by."""
    torch = sys.modules.get("torch")
    return "torch" if torch is not None and torch.cuda.is_initialized() else "cupy"


@ops.untraced
class EventHandle:
    """Marks the work that the current stream has so far."""

    def __init__(self, framework: str | None = None) -> None:
        self._framework, self._cuda = framework or likely_framework(), load_cupy().cuda
        self._event = self._cuda.Event(disable_timing=True)
        self._cuda.runtime.eventRecord(self._event.ptr, self._current_stream())

    def current_stream_wait(self) -> None:
        self.precede(self._current_stream())

    def precede(self, stream: int) -> None:
        self._cuda.runtime.streamWaitEvent(stream, self._event.ptr)

    def is_done(self) -> bool:
        return self._event.done

    def synchronize(self) -> None:
        self._event.synchronize()

    def _current_stream(self) -> int:
        return current_stream(self._framework, self._cuda.runtime.getDevice())


@ops.untraced
class EventOverlap:
    """A call's end, if it was asynchronous. As a context manager it waits on exit."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is None:
            raise Error("there is no event to wait for: the call needs async_finish=True")
        self.event.current_stream_wait()

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
