"""One call's work on the GPU, and the stream rule: docs/graphs.md states it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import Error
from . import streams
from .arrays import (
    CUPY,
    OTHER,
    TORCH,
    Allocation,
    Kind,
    imported,
    interface_stream,
    is_tensor,
    reader_of,
)
from .captures import Capture, capture_of, open_captures
from .devices import Gpu
from .footprints import Footprint
from .libraries import cupy


class Submission:
    """A context manager, inside which the GPU is the current one.

    The work's arrays are `read`, then the work is `order`ed, launched on `stream` and `record`ed.

    Attributes:
        capture: The one that the work becomes part of, or None if it runs now.
        follows, leads: The frameworks whose current streams the work is ordered with: after what
            they have so far, and before what they get later.
        elsewhere: The frameworks whose current stream is not known to be `stream`.
        buffers, turns: The memory and the turn of each buffer that the work calls.
        locks: Released on exit.
        awaits_host: Whether the work waits for calls that this process has yet to make.
    """

    __slots__ = (
        "_cupys", "_first", "_others", "_outer_device", "_torchs", "awaits_host", "buffers",
        "capture", "elsewhere", "follows", "footprint", "gpu", "leads", "locks", "requested",
        "stream", "turns",
    )  # fmt: skip
    stream: Any
    capture: Capture | None

    def __init__(self, gpu: Gpu, stream: Any, first: Any = None) -> None:
        """Without a `stream`, work goes where the framework of the `first` array puts its own."""
        self.gpu, self.requested, self._first = gpu, stream, first
        self.footprint = Footprint()
        self.buffers: list[Any] = []
        self.turns: list[Any] = []
        self.locks: list[Any] = []
        self._others: list[tuple[int, Any]] = []  # Current streams besides the work's own.
        self.follows = self.leads = 0
        self.elsewhere = OTHER
        self.awaits_host = False

    def __enter__(self) -> Submission:
        runtime = cupy.cuda.runtime
        self._outer_device = runtime.getDevice()
        try:
            runtime.setDevice(self.gpu.index)  # Even if it is current: a new thread has no context.
            self._choose_stream()
            if self.capture is None:
                self.gpu.timeline.retire()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for lock in self.locks:
            lock.release()
        if self._outer_device != self.gpu.index:
            cupy.cuda.runtime.setDevice(self._outer_device)

    def _choose_stream(self) -> None:
        device, first = self.gpu.index, self._first
        self._cupys = stream = cupys = cupy.cuda.get_current_stream(device)
        self._torchs = torchs = streams.of_torch(device)
        if self.requested is not None:
            stream = streams.as_stream(self.requested, device)
        elif reader_of(type(first)) is None:
            if (pointer := interface_stream(first)) is not None:
                stream = streams.stream_at(pointer, device)
        elif torchs is not None and torchs.ptr != cupys.ptr and is_tensor(first):
            stream = torchs
        self.stream, self.capture = stream, capture_of(stream)
        if cupys.ptr != stream.ptr or (torchs is not None and torchs.ptr != stream.ptr):
            self._meet([(CUPY, cupys)] + [(TORCH, torchs)] * (torchs is not None))

    def _meet(self, current: list[tuple[int, Any]]) -> None:
        """Joins a capture on any of the frameworks' `current` streams, and notes the others."""
        captures = [capture_of(stream) for _, stream in current]
        for (framework, stream), capture in zip(current, captures, strict=True):
            if capture is None or capture is self.capture:
                continue
            if self.capture or self.requested is not None:
                raise Error(
                    f"{'CuPy' if framework == CUPY else 'PyTorch'}'s current stream is being "
                    "captured, but this call's stream is no part of that capture, so the graph "
                    "would lack the call: leave stream= out, or fork that stream from the "
                    "captured one"
                )
            self.stream, self.capture = stream, capture
        for (framework, stream), capture in zip(current, captures, strict=True):
            if stream.ptr != self.stream.ptr:
                self.elsewhere |= framework
                if capture is self.capture:
                    self._others.append((framework, stream))
        # A program that has put PyTorch on a stream of its own expects every call to be there.
        if self.requested is None and self._torchs is not None and self._torchs.ptr:
            self.follows = self.leads = TORCH

    @property
    def is_torchs_capture(self) -> bool:
        """PyTorch's graphs keep their own memory valid, and reuse it from layer to layer."""
        if self.capture is None or self.capture.is_ours or self._torchs is None:
            return False
        return capture_of(self._torchs) is self.capture

    def read(
        self, names: Sequence[str], arrays: list[Any]
    ) -> tuple[tuple[Kind | None, ...], list[int], list[Allocation | None]]:
        """An array that has to be imported is replaced in `arrays`."""
        allocations: list[Allocation | None] = [None] * len(arrays)
        kinds: list[Kind | None] = [None] * len(arrays)
        addresses = [0] * len(arrays)
        for index, array in enumerate(arrays):
            if array is None:
                continue
            if (reader := reader_of(type(array))) is None:
                arrays[index] = array = self._import(names[index], array)
                reading = array.reading
            else:
                try:
                    reading = reader(array)
                except RuntimeError as error:  # From a sparse, nested or fake tensor.
                    raise TypeError(f"{names[index]} must be a dense array: {error}") from None
            kinds[index], addresses[index], allocations[index] = reading
        return tuple(kinds), addresses, allocations

    def _import(self, name: str, array: Any) -> Any:
        if (pointer := interface_stream(array)) is not None:
            stream = streams.stream_at(pointer, self.gpu.index)
            is_new = all(stream.ptr != known.ptr for bit, known in self._others if bit == OTHER)
            if is_new and stream.ptr != self.stream.ptr and capture_of(stream) is self.capture:
                self._others.append((OTHER, stream))
        with streams.RelaxedCapture():
            # A captured stream would draw the producer into the capture, and JAX refuses -1.
            consumer = self.capture.idle_stream if self.capture else self.stream
            return imported(name, array, consumer.ptr or 1)

    @contextlib.contextmanager
    def as_cupys(self) -> Iterator[None]:
        """Inside it, CuPy allocates and works on this stream."""
        with streams.RelaxedCapture():
            try:
                self.stream.use()
                yield
            finally:
                self._cupys.use()

    def order(self) -> None:
        """Puts `stream` after all that the work depends on. `footprint` must be complete."""
        if self.capture is None and any(
            capture.footprint.races_with(self.footprint) for capture in open_captures()
        ):
            raise Error(
                "this call uses arrays of a capture that has not ended, but would run now and be "
                "no part of the graph: pass the captured stream as stream="
            )
        for framework, other in self._others:
            if framework & self.follows:
                streams.follow(self.stream, other)
        (self.capture or self.gpu).timeline.order(self.stream, self.footprint)

    def record(self, held: list[Any], allocations: dict[int, int]) -> None:
        """After the last launch. `held` lives until the GPU is done, or as long as the graph."""
        if self.requested is None and not self.awaits_host:
            for framework, other in self._others:
                if framework & self.leads:
                    streams.follow(other, self.stream)
        if (capture := self.capture) is None:
            held += self.buffers
            self.gpu.timeline.record(
                self.stream, self.footprint, held, allocations, self.awaits_host
            )
            return
        capture.kept += held + self.buffers
        capture.footprint.add(self.footprint)
        capture.frameworks |= self.follows
        capture.timeline.record(self.stream, self.footprint, None, {}, self.awaits_host)
