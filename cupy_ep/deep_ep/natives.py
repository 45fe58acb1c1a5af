"""The native buffers behind a DeepEP buffer, which learns its shapes only from its calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

from ..buffer import Buffer
from ..config import Config
from ..errors import Error
from ..group import Group, init
from ..plan.nodes import largest_node_size
from ..runtime import lifetimes, streams
from ..runtime.devices import current_gpu
from ..runtime.frameworks import Operation
from ..runtime.libraries import cupy
from .events import EventHandle, EventOverlap


class Natives:
    # A process has one NVSHMEM, which must outlive all DeepEP buffers.
    _groups: ClassVar[list[Group]] = []
    _open = 0

    def __init__(self, comm: Any, nbytes: int, timeout: float, ranks_per_node: int | None) -> None:
        """Collective. Buffers that fit in `nbytes` can later be made during a capture."""
        self.gpu = current_gpu()
        self.gpu.enter()
        self.group = init(comm)
        self._groups.append(self.group)
        Natives._open += 1
        detected = largest_node_size(self.group._open_heap().mapped)
        self.ranks_per_node = ranks_per_node or detected
        self._reserve = self.group._reserve(nbytes, self.ranks_per_node)
        self._timeout = timeout
        self._buffers: list[Buffer] | None = []
        self.side_stream = cupy.cuda.Stream(non_blocking=True, priority=-1)

    def new_buffer(self, *shape: int, **options: Any) -> Buffer:
        """Collective."""
        config = Config(
            *shape, timeout=self._timeout, ranks_per_node=self.ranks_per_node, **options
        )
        buffers = self._open_buffers()
        buffers.append(Buffer._around(self.group._connect(config, self._reserve), self.group))
        return buffers[-1]

    def close(self) -> None:
        if self._buffers is None:
            return
        for buffer in self._buffers:
            buffer.close()
        self._buffers = self._reserve = None
        Natives._open -= 1
        while self._groups and not Natives._open:
            self._groups.pop().close()

    @contextlib.contextmanager
    def operation(
        self, arrays: tuple[Any, ...], previous_event: Any = None, is_async: bool = False
    ) -> Iterator[tuple[Operation, EventOverlap]]:
        """A call's first step. An asynchronous one runs beside what the caller enqueues next."""
        self._open_buffers()
        callers = streams.default_for(arrays[0], self.gpu.index)
        if event := getattr(previous_event, "event", previous_event):
            callers.wait_event(event._event)
        if is_async:
            self.side_stream.wait_event(streams.new_event(callers))
        operation = Operation(self.gpu, arrays[0], self.side_stream if is_async else callers)
        overlap = EventOverlap()
        try:
            with operation.step():
                yield operation, overlap
        finally:
            if is_async:
                overlap.event = EventHandle._on(self.side_stream, operation.framework)
                # Their allocator knows nothing of the side stream.
                overlap.extra_tensors = used = [arrays, operation.allocations]
                if not self.side_stream.is_capturing():
                    lifetimes.keep_until(overlap.event._event, used)

    def _open_buffers(self) -> list[Buffer]:
        if self._buffers is None:
            raise Error("this buffer was destroyed")
        return self._buffers
