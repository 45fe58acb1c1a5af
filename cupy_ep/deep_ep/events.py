"""DeepEP's events, on the current stream of the caller's framework."""

from __future__ import annotations

import sys
from typing import Any

from ..errors import Error
from ..runtime import streams
from ..runtime.devices import current_gpu
from ..runtime.frameworks import current_stream


def likely_framework() -> str:
    """For a call that has no array to go by."""
    torch = sys.modules.get("torch")
    return "torch" if torch is not None and torch.cuda.is_initialized() else "cupy"


class EventHandle:
    """Marks the work that the current stream has so far."""

    def __init__(self) -> None:
        self._framework = likely_framework()
        self._event = streams.new_event(self._current_stream())

    @classmethod
    def _on(cls, stream: Any, framework: str) -> EventHandle:
        handle = cls.__new__(cls)
        handle._framework, handle._event = framework, streams.new_event(stream)
        return handle

    def current_stream_wait(self) -> None:
        self._current_stream().wait_event(self._event)

    def _current_stream(self) -> Any:
        return current_stream(self._framework, current_gpu().index)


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
