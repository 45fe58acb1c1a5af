"""Streams from any framework, and order between them."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from .libraries import checked, cupy, driver

NOT_CAPTURING = 0
_LEGACY_STREAM = 1  # CUDA's other name for stream 0.


class _Foreign:
    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


@lru_cache(maxsize=256)
def _stream_at(pointer: int, device: int) -> Any:
    if pointer in (0, _LEGACY_STREAM):
        return cupy.cuda.Stream.null
    return cupy.cuda.Stream.from_external(_Foreign(pointer))


def as_stream(stream: Any, device: int) -> Any:
    """A CuPy stream for a `stream` argument."""
    if isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return _stream_at(int(stream.__cuda_stream__()[1]), device)
    pointer = getattr(stream, "cuda_stream", stream)  # PyTorch before it had the protocol.
    if isinstance(pointer, int) and not isinstance(pointer, bool) and pointer >= 0:
        return _stream_at(pointer, device)
    raise TypeError(
        "stream must be a CuPy stream, an object with __cuda_stream__ or an integer, "
        f"got {stream!r}"
    )


def of_torch(device: int) -> Any:
    """PyTorch's current stream."""
    # What PyTorch's own compiled code calls: the public way takes several microseconds.
    return _stream_at(sys.modules["torch"]._C._cuda_getCurrentRawStream(device), device)


def default_for(array: Any, device: int) -> Any:
    """Where a call goes: to its first array's framework, but never past CuPy's capture."""
    producer, own = producer_of(array, device), cupy.cuda.get_current_stream(device)
    if producer is None or producer.ptr == own.ptr:
        return own
    return own if capture_of(own)[0] and not capture_of(producer)[0] else producer


def producer_of(array: Any, device: int) -> Any | None:
    """The stream on which the array's framework is working, if that can be known."""
    if isinstance(getattr(array, "bytes", array), cupy.ndarray):
        return cupy.cuda.get_current_stream()
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return of_torch(device)
    if not hasattr(array, "__dlpack__"):
        pointer = getattr(array, "__cuda_array_interface__", {}).get("stream")
        return None if pointer is None else _stream_at(pointer, device)
    return None


def capture_of(stream: Any) -> tuple[int, Any]:
    """The number of the capture that the stream is in and its graph, or NOT_CAPTURING."""
    if stream.ptr == 0:
        return NOT_CAPTURING, None
    status, number, graph, *_ = checked(driver.cuStreamGetCaptureInfo(stream.ptr))
    return (int(number), graph) if status else (NOT_CAPTURING, None)


def new_event(stream: Any) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    return event


@contextlib.contextmanager
def forked(main: Any, sides: Sequence[Any]) -> Iterator[list[Any]]:
    """Yields all streams. `sides` follow `main` at the start, and it follows them at the end."""
    fork = new_event(main)
    for side in sides:
        side.wait_event(fork)
    yield [main, *sides]
    for side in sides:
        main.wait_event(new_event(side))


def follow(stream: Any, earlier: Any) -> None:
    """Work enqueued on `stream` from now on runs after what `earlier` has so far."""
    # A blocking stream follows stream 0 by itself. An event there would also make it wait for all
    # other blocking streams, on which a rank of the same cluster may be waiting for this one.
    if earlier.ptr == 0 and not stream.is_non_blocking:
        return
    stream.wait_event(new_event(earlier))


class CallOrder:
    """Keeps one buffer's calls in order on the GPU, whichever streams they are made on."""

    def __init__(self) -> None:
        # The latest call outside a capture, and the latest inside one.
        self._latest: dict[bool, tuple[int, Any, Any]] = {}

    def join(self, stream: Any, capture: int) -> None:
        if latest := self._latest.get(capture == NOT_CAPTURING):
            latest_capture, latest_stream, event = latest
            if latest_capture == capture and latest_stream.ptr != stream.ptr:
                stream.wait_event(event)

    def record(self, stream: Any, capture: int, event: Any) -> None:
        self._latest[capture == NOT_CAPTURING] = capture, stream, event
