"""What V1's and V2's buffers are made of: a group, its arenas, and a stream to communicate on."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, ClassVar

from ..errors import Error
from ..group import init
from ..runtime.devices import current_gpu
from ..runtime.libraries import cupy
from ..runtime.streams import new_event
from .arena import Arena, ArenaHandle, Arrays, Context
from .frameworks import framework_of, likely_framework
from .utils import EventHandle, EventOverlap


class Core:
    # PyTorch's allocator may use a stream for as long as it has memory that was used there.
    _streams: ClassVar[list[Any]] = []

    def __init__(self, comm: Any) -> None:
        """Collective. DeepEP uses the current GPU, where `init` might choose the local rank's."""
        self.gpu = current_gpu()
        self.gpu.enter()
        self.group = init(comm)
        self.comm_stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._streams.append(self.comm_stream)
        self.is_closed = False

    def fewest(self, nbytes: int) -> int:
        """Of all ranks. Collective."""
        return min(map(int, self.group.all_gather(str(nbytes).encode())))

    def callers_comm_stream(self) -> Any:
        return likely_framework(self.gpu).own_stream(self.comm_stream)

    def close(self) -> None:
        """Collective."""
        self.is_closed = True
        self.group.close()

    def require_open(self) -> None:
        if self.is_closed:
            raise Error("this buffer was destroyed")


class Step:
    """A context manager around one DeepEP call on an arena. If the call raises, its peers are told.

    Attributes:
        event: The call's end, once the block has ended.
        is_awaited: Whether peers wait for the call.
    """

    is_awaited = True
    _outer: contextlib.ExitStack | None = None  # While the comm stream is the current one.
    _arrays: Arrays | None = None

    def __init__(self, core: Core, arena: Arena, like: Any) -> None:
        """The results are of the framework of `like`."""
        self._core, self.arena = core, arena
        self.framework = framework_of(like, core.gpu)
        self.context, self.event = Context(self.framework), EventOverlap()

    def __enter__(self) -> Step:
        self._core.require_open()
        return self

    def begin(self, inputs: Arrays, events: Sequence[Any], is_async: bool) -> Context:
        """The call follows `events`. If it `is_async`, it runs beside what the caller enqueues
        next, or has enqueued since the first of them."""
        self.arena.poll()
        if is_async or any(events):
            self._order(inputs, [*map(_cuda_event, events)], is_async)
        return self.context

    def rows(self, inputs: Arrays, arrays: Arrays) -> Any:
        """A dispatch's, with their scales if they have any."""
        give = self.framework.give
        rows = give(_typed_as(inputs["x"], arrays["out.x"]))
        scales = arrays["out.scales"]
        return rows if scales is None else (rows, give(_typed_as(inputs["scales"], scales)))

    def made(self, arrays: Arrays) -> Arrays:
        """Notes a call's arrays, which the caller goes on to use on its own stream."""
        self._arrays = arrays
        return arrays

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        try:
            if exception_type and issubclass(exception_type, Exception) and self.is_awaited:
                self.arena.refuse(self.context)
        finally:
            if self.context.stream is not None:
                self._end_on_comm_stream(self._arrays or {})

    def _end_on_comm_stream(self, arrays: Arrays) -> None:
        self.event.event = EventHandle.after(self._core.comm_stream, self.framework)
        if self._outer is None:
            self.event.event.held = arrays
            return
        self._outer.close()
        results = [array for name, array in arrays.items() if name.startswith("out")]
        self.framework.lend(results, self.framework.current_stream())

    def _order(self, inputs: Arrays, events: list[Any], is_async: bool) -> None:
        framework, comm_stream = self.framework, self._core.comm_stream
        current = framework.current_stream()
        runs_ahead = bool(events and events[0]) and framework.records_streams
        if is_async and not runs_ahead:
            events.append(new_event(current))
        for event in filter(None, events):
            (comm_stream if is_async else current).wait_event(event)
        if not is_async:
            return
        # PyTorch reuses no recorded tensor until a capture ends, so there the event holds them.
        if not runs_ahead and current.ptr and current.is_capturing():
            self.context = Context(framework, comm_stream)
            return
        given = [array for array in inputs.values() if array is not None]
        self.context = Context(framework, comm_stream, framework.lend(given, comm_stream))
        self._outer = contextlib.ExitStack()
        self._outer.enter_context(framework.on(comm_stream))


def split_rows(x: Any) -> Arrays:
    """Rows, or a pair of rows and scales, as a dispatch's inputs."""
    if not isinstance(x, tuple):
        return {"x": x, "scales": None}
    if len(x) != 2:
        raise ValueError(f"x must be rows or a pair of rows and scales, got {len(x)} arrays")
    return {"x": x[0], "scales": x[1]}


def first_of(x: Any) -> Any:
    return x[0] if isinstance(x, tuple) and x else x


def split_bias(bias: Any) -> Arrays:
    given = [one for one in bias if one is not None] if isinstance(bias, tuple) else [bias]
    if len(given) > 2:
        raise ValueError(f"bias must be an array or a pair, got {len(given)} arrays")
    return dict(zip(("bias", "bias[1]"), given, strict=False))


def own_routed(routed: Any, arenas: Sequence[Arena], call: str) -> ArenaHandle:
    if not isinstance(routed, ArenaHandle) or routed.arena not in arenas:
        raise ValueError(f"handle must come from this buffer's {call}, got another")
    return routed


def _cuda_event(event: Any) -> Any:
    handle = event.event if isinstance(event, EventOverlap) else event
    if not isinstance(handle, EventHandle | None):
        raise TypeError(f"an event must come from capture() or a call, got {type(event).__name__}")
    return handle and handle.event


def _typed_as(given: Any, array: Any) -> Any:
    """Narrow formats that a plan has no name for arrive as bytes."""
    is_narrow = getattr(given, "itemsize", 0) == 1 and hasattr(array, "view")
    return array.view(given.dtype) if is_narrow and array.dtype != given.dtype else array
