"""DeepEP's events, in the module in which its callers look for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..compilers import untraced
from ..errors import Error
from ..runtime.streams import new_event
from .frameworks import Framework, likely_framework


@untraced
class EventHandle:
    """Marks the work that the current stream has so far."""

    held: Any = None  # What that work uses, if nothing else keeps it.

    def __init__(self) -> None:
        self._framework = likely_framework()
        self.event = new_event(self._framework.current_stream())

    @classmethod
    def after(cls, stream: Any, framework: Framework) -> EventHandle:
        handle = cls.__new__(cls)
        handle._framework, handle.event = framework, new_event(stream)
        return handle

    def current_stream_wait(self) -> None:
        self._framework.current_stream().wait_event(self.event)


class EventOverlap:
    """A call's end, if it was asynchronous. As a context manager it waits on exit."""

    _hook: Callable[[], None] | None = None
    _releases_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    @untraced
    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise Error(
                "there is no event to wait for: the call needs async_finish=True, or in V2 "
                "async_with_compute_stream=True"
            )
        self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], None]) -> None:
        if self._hook is not None:
            raise Error("this event already has a hook")
        self._hook = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        releases, self._releases_on_exit = self._releases_on_exit, False
        if self.event is not None:
            self.current_stream_wait(releases)
