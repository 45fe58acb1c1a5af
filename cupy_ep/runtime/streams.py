"""Streams from any framework, and order between them."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from .libraries import cupy, driver

_LEGACY_STREAM = 1  # CUDA's other name for stream 0.


class _Foreign:
    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


@lru_cache(maxsize=256)
def stream_at(pointer: int, device: int) -> Any:
    if pointer in (0, _LEGACY_STREAM):
        return cupy.cuda.Stream.null
    stream = cupy.cuda.Stream.from_external(_Foreign(pointer))
    stream.is_borrowed = True
    return stream


def outlives_capture(stream: Any) -> bool:
    """Whether the stream may still be asked about when its owner is done with it."""
    if not (isinstance(stream, cupy.cuda.ExternalStream) or hasattr(stream, "is_borrowed")):
        return True
    # PyTorch never destroys the streams of its pool. The id of any other is its address.
    if current_on(cupy.cuda.runtime.getDevice()).torchs_pointer() != stream.ptr:
        return False
    return sys.modules["torch"].cuda.current_stream().stream_id != stream.ptr


def as_stream(stream: Any, device: int) -> Any:
    """A CuPy stream for a `stream` argument."""
    if isinstance(stream, (cupy.cuda.Stream, cupy.cuda.ExternalStream)):
        if stream.device_id not in (-1, device):
            raise ValueError(f"stream must be on GPU {device}, got one on GPU {stream.device_id}")
        return stream
    pointer = getattr(stream, "cuda_stream", stream)  # PyTorch's, which is quicker to ask.
    if isinstance(pointer, int) and not isinstance(pointer, bool) and pointer >= 0:
        return stream_at(pointer, device)
    if hasattr(stream, "__cuda_stream__"):
        return stream_at(int(stream.__cuda_stream__()[1]), device)
    raise TypeError(
        "stream must be a CuPy stream, an object with __cuda_stream__ or an integer, "
        f"got {stream!r}"
    )


class CurrentStreams:
    """Those of the calling thread, on one GPU. PyTorch's is None until it uses a GPU."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.cupys: Callable[[], Any] = partial(cupy.cuda.get_current_stream, device)
        self.torchs_pointer: Callable[[], int | None] = self._look_for_torch

    def torchs(self) -> Any | None:
        pointer = self.torchs_pointer()
        return None if pointer is None else stream_at(pointer, self._device)

    def _look_for_torch(self) -> int | None:
        try:
            torch = sys.modules.get("torch")
            if torch is None or not torch.cuda.is_initialized():
                return None
        except AttributeError:  # Another thread is still importing it.
            return None
        # What PyTorch's own compiled code calls: the public way takes several microseconds.
        self.torchs_pointer = partial(torch._C._cuda_getCurrentRawStream, self._device)
        return self.torchs_pointer()


current_on = cache(CurrentStreams)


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
    # Stream 0 and a blocking stream follow each other by themselves. An event on stream 0 would
    # also wait for all other blocking streams, on which a cluster's rank may await this one.
    if (stream.ptr and earlier.ptr) or (earlier if earlier.ptr else stream).is_non_blocking:
        stream.wait_event(new_event(earlier))


@cache
def _relaxed_mode() -> Any:
    return driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class RelaxedCapture:
    """A context in which this thread may allocate, load kernels and query events.

    Outside it, those would end a strict capture such as PyTorch's, even one of another thread.
    """

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        _, self._outer = driver.cuThreadExchangeStreamCaptureMode(_relaxed_mode())

    def __exit__(self, *exception: object) -> None:
        driver.cuThreadExchangeStreamCaptureMode(self._outer)
