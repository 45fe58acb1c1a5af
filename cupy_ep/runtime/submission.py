"""One call's work on the GPU, and the stream rule: docs/streams.md states it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..errors import Error
from . import streams
from .arrays import imported, interface_stream, is_tensor, needs_import, readers
from .captures import Capture, capture_of, maybe_open, open_captures
from .devices import Gpu
from .footprints import Footprint
from .libraries import nvtx
from .readings import CUPY, NO_ARRAY, OTHER, TORCH
from .timeline import NO_ALLOCATIONS, Allocations


class Submission:
    """A context manager, inside which the GPU is the current one, and an NVTX range is open.

    The work's arrays are `read`, then the work is `order`ed, launched on `stream` and `record`ed.

    Attributes:
        capture: The one that the work becomes part of, or None if it runs now.
        elsewhere: The frameworks whose current stream is not known to be `stream`.
        named: The streams that its arrays name in their CUDA array interfaces.
        turns: The Turn of each buffer that the work calls.
        locks: Released on exit.
        awaits_host: Whether the work waits for calls that this process has yet to make.
    """

    capture: Capture | None = None
    elsewhere, awaits_host = OTHER, False
    named: tuple[Any, ...] = ()
    _others: tuple[tuple[int, Any], ...] = ()  # Current streams besides the work's own.
    _always_ordered = 0  # The frameworks that count even if none of the arrays is theirs.

    def __init__(self, gpu: Gpu, name: str, stream: Any, first: Any = None) -> None:
        """Without a `stream`, work goes where the framework of the `first` array puts its own."""
        self.gpu, self.requested = gpu, stream
        self.turns: list[Any] = []
        self.locks: list[Any] = []
        self._outer_device = gpu.runtime.getDevice()
        nvtx.RangePush(name)
        try:
            gpu.runtime.setDevice(gpu.index)  # Even if it is current: a new thread has no context.
            self.stream = self._cupys = cupys = gpu.streams.cupys()
            are_apart = gpu.streams.torchs_pointer() not in (None, cupys.ptr)
            if are_apart or stream is not None or needs_import(first):
                self._choose_stream(first, are_apart)
            elif cupys.ptr:
                self.capture = capture_of(cupys)
            if gpu.timeline.is_due and self.capture is None:
                gpu.timeline.retire()
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __enter__(self) -> Submission:
        return self

    def __exit__(self, exception_type: object, exception: object, traceback: object) -> None:
        for lock in self.locks:
            lock.release()
        nvtx.RangePop()
        if self._outer_device != self.gpu.index:
            self.gpu.runtime.setDevice(self._outer_device)

    def _choose_stream(self, first: Any, are_apart: bool) -> None:
        """The slow path. `are_apart` says that CuPy and PyTorch have different current streams."""
        torchs = self.gpu.streams.torchs()
        if self.requested is not None:
            self.stream = streams.as_stream(self.requested, self.gpu.index)
        elif are_apart and is_tensor(first):
            self.stream = torchs
        elif needs_import(first) and (pointer := interface_stream(first)) is not None:
            self.stream = streams.stream_at(pointer, self.gpu.index)
        self.capture = capture_of(self.stream)
        self._join_capture_and_note_streams(self._cupys, torchs)

    def _join_capture_and_note_streams(self, cupys: Any, torchs: Any) -> None:
        """Joins a capture on any of the frameworks' current streams, and notes the others."""
        current = [(CUPY, cupys, capture_of(cupys))]
        if torchs is not None:
            current.append((TORCH, torchs, capture_of(torchs)))
            # A program that has put PyTorch on a stream of its own expects every call to be there.
            if self.requested is None and torchs.ptr:
                self._always_ordered = TORCH
        for framework, stream, capture in current:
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
        for framework, stream, capture in current:
            if stream.ptr != self.stream.ptr:
                self.elsewhere |= framework
                if capture is self.capture:
                    self._others += ((framework, stream),)

    @property
    def is_torchs_capture(self) -> bool:
        """PyTorch's graphs keep their own memory valid, and reuse it from layer to layer."""
        if self.capture is None or self.capture.is_ours:
            return False
        torchs = self.gpu.streams.torchs()
        return torchs is not None and capture_of(torchs) is self.capture

    def read(
        self, names: Sequence[str], arrays: list[Any], known: tuple[Any, ...] = ()
    ) -> tuple[Any, list[Any]]:
        """A Reading for each, and what keeps its memory: itself, unless it has to be imported.

        `known` has the readings of the last few arrays, if an earlier call has made them.
        """
        try:
            others = arrays[: -len(known)] if known else arrays
            found = [NO_ARRAY if one is None else readers[type(one)](one) for one in others]
            return tuple(found) + known, arrays
        except RuntimeError:  # Some array has no reader: it is imported, or refused by name.
            owners = arrays.copy()
        return tuple(self._read_with_imports(names, owners)), owners

    def address_of(self, name: str, array: Any) -> int:
        return self.read((name,), [array])[0][0][1]

    def _read_with_imports(self, names: Sequence[str], arrays: list[Any]) -> Iterator[Any]:
        for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
            if needs_import(array):
                arrays[index] = array = self._import(name, array)
            try:
                yield readers[type(array)](array)
            except RuntimeError as error:  # From a sparse, nested or fake tensor.
                raise TypeError(f"{name} must be a dense array: {error}") from None

    def order_with_named(self, named: Iterable[Any]) -> None:
        """Orders the work with streams that arrays name, as it does with a framework's."""
        for stream in named:
            if all(stream.ptr != known.ptr for known in self.named):
                self.named += (stream,)
                if stream.ptr != self.stream.ptr and capture_of(stream) is self.capture:
                    self._others += ((OTHER, stream),)

    def _import(self, name: str, array: Any) -> Any:
        if (pointer := interface_stream(array)) is not None:
            self.order_with_named([streams.stream_at(pointer, self.gpu.index)])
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

    def order(self, footprint: Footprint) -> None:
        """Puts `stream` after all that the work depends on."""
        if maybe_open and not self.capture:
            _require_no_race_with_captures(footprint)
        for framework, other in self._others:
            if framework & (footprint.follows | self._always_ordered):
                streams.follow(self.stream, other)
        (self.capture or self.gpu).timeline.order(self.stream, footprint)

    def record(
        self, footprint: Footprint, held: Any, allocations: Allocations = NO_ALLOCATIONS
    ) -> None:
        """After the last launch. `held` lives until the GPU is done, or as long as the graph."""
        for framework, other in self._others:
            is_led = framework & (footprint.leads | self._always_ordered)
            if is_led and self.requested is None and not self.awaits_host:
                streams.follow(other, self.stream)
        if capture := self.capture:
            capture.kept.append(held)
            capture.footprint.add(footprint)
            capture.named |= {stream.ptr: stream for stream in self.named}
            held, allocations = None, NO_ALLOCATIONS
        (capture or self.gpu).timeline.record(
            self.stream, footprint, held, allocations, self.awaits_host
        )


def _require_no_race_with_captures(footprint: Footprint) -> None:
    if any(capture.footprint.races_with(footprint) for capture in open_captures()):
        raise Error(
            "this call uses arrays of a capture that has not ended, but would run now and be no "
            "part of the graph: pass the captured stream as stream="
        )
