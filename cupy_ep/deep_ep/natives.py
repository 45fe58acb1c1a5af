"""The native buffers behind a DeepEP buffer, which learns its shapes only from its calls."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any, ClassVar

from .. import Buffer, Config, Error, init
from .events import EventHandle, EventOverlap
from .operations import Operation, current_stream, load_cupy, operation_for

# The asynchronous calls whose inputs are held for them. With more, the host waits for the oldest.
_MOST_IN_FLIGHT = 8


def _enter_current_gpu() -> int:
    """DeepEP uses the current one, where `init` might choose the local rank's."""
    runtime = load_cupy().cuda.runtime
    try:
        device = runtime.getDevice()
    except RuntimeError as error:
        raise Error(f"no usable NVIDIA GPU: {error}") from None
    runtime.setDevice(device)
    runtime.free(0)
    return device


class Natives:
    # PyTorch's allocator may use a stream for as long as it has memory that was used there.
    _streams: ClassVar[list[Any]] = []

    def __init__(self, comm: Any, nbytes: int, timeout: float, ranks_per_node: int | None) -> None:
        """Collective. Buffers that fit in `nbytes` can later be made during a capture."""
        cuda = load_cupy().cuda
        self.device = _enter_current_gpu()
        self.group = init(comm)
        self.ranks_per_node = ranks_per_node or self.group.ranks_per_node
        self.kilohertz = cuda.runtime.deviceGetAttribute(
            cuda.runtime.cudaDevAttrClockRate, self.device
        )
        self._reserve = self.group.reserve(nbytes, self.ranks_per_node)
        self._timeout = timeout
        self._is_closed = False
        self.side_stream = cuda.Stream(non_blocking=True, priority=-1)
        self._streams.append(self.side_stream)
        self._in_graphs: list[Any] = []
        self._in_flight: deque[tuple[EventHandle, list[Any]]] = deque()

    def new_buffer(self, *shape: int, **options: Any) -> Buffer:
        """Collective."""
        config = Config(
            *shape, timeout=self._timeout, ranks_per_node=self.ranks_per_node, **options
        )
        self._require_open()
        return Buffer(self.group, config, reserve=self._reserve)

    def close(self) -> None:
        self._is_closed, self._reserve = True, None
        self.group.close()
        self._in_flight.clear()

    @contextlib.contextmanager
    def operation(
        self, arrays: tuple[Any, ...], previous_event: Any = None, is_async: bool = False
    ) -> Iterator[tuple[Operation, EventOverlap]]:
        """A call's first step. An asynchronous one runs beside what the caller enqueues next."""
        self._require_open()
        side_stream = self.side_stream if is_async else None
        op = operation_for(arrays[0], self.device, side_stream, self._in_graphs)
        if event := getattr(previous_event, "event", previous_event):
            event.precede(current_stream(op.framework, self.device))
        overlap, foreign = EventOverlap(), []
        if is_async:
            EventHandle(op.framework).precede(self.side_stream.ptr)
            foreign = op.protect(arrays)
        with op.step():
            try:
                yield op, overlap
            finally:
                if is_async:
                    overlap.event, overlap.extra_tensors = EventHandle(op.framework), arrays
                    if not op.is_capturing():
                        self._hold(overlap.event, foreign)

    def _hold(self, event: EventHandle, arrays: list[Any]) -> None:
        while self._in_flight and (
            self._in_flight[0][0].is_done() or len(self._in_flight) >= _MOST_IN_FLIGHT
        ):
            self._in_flight.popleft()[0].synchronize()
        if arrays:
            self._in_flight.append((event, arrays))

    def _require_open(self) -> None:
        if self._is_closed:
            raise Error("this buffer was destroyed")
