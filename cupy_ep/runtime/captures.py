"""What is known of each stream capture, whoever began it, for as long as its graph lives."""

from __future__ import annotations

import ctypes
import threading
from functools import cache, cached_property
from typing import Any

from . import streams
from .footprints import Footprint
from .libraries import checked, cupy, driver
from .timeline import Timeline

_lock = threading.RLock()
_by_number: dict[int, Capture] = {}
# Those that may not have ended, with a stream by which that can be told.
maybe_open: dict[Capture, Any] = {}


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


class Capture:
    """CUDA calls a user object's destructor once the graph, its executables and their launches are
    all gone. It does so on a thread of its own, where running Python could deadlock, so the
    destructor is plain sem_post and the semaphore is polled.

    Attributes:
        kept: Objects that live as long as the graph.
        is_ours: Whether `ep.capture` began it, so that its replays are seen.
        footprint, named: Of all its calls together.
        turns, fills: What a replay changes on the host, by endpoint and by handle.
    """

    _SEMAPHORE_BYTES = 64

    def __init__(self, graph: Any) -> None:
        self.kept: list[Any] = []
        self.is_ours = False
        self.timeline, self.footprint = Timeline(), Footprint()
        self.named: dict[int, Any] = {}
        self.turns: dict[Any, Any] = {}
        self.fills: dict[Any, int] = {}

        libc = _libc()
        # Not Python's memory: the destructor may run after the interpreter has gone.
        self._semaphore = ctypes.c_void_p(libc.malloc(self._SEMAPHORE_BYTES))
        libc.sem_init(self._semaphore, 0, 0)
        post = driver.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
        no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        tenant = checked(driver.cuUserObjectCreate(self._semaphore.value, post, 1, no_sync))
        checked(driver.cuGraphRetainUserObject(graph, tenant, 1, move))

    @cached_property
    def idle_stream(self) -> Any:
        """No work runs on it, so it does no harm if an array's producer draws it in."""
        return cupy.cuda.Stream(non_blocking=True)

    def release_if_graph_is_gone(self) -> bool:
        if _libc().sem_trywait(self._semaphore) != 0:
            return False
        _libc().free(self._semaphore)
        return True


def capture_of(stream: Any) -> Capture | None:
    if not stream.ptr or not stream.is_capturing():
        return None
    _, number, graph, *_ = checked(driver.cuStreamGetCaptureInfo(stream.ptr))
    with _lock:
        if (capture := _by_number.get(int(number))) is None:
            release_dead_graphs()
            capture = _by_number[int(number)] = Capture(graph)
            if streams.outlives_capture(stream):
                maybe_open[capture] = stream
    return capture


def adopt(stream: Any) -> Capture:
    """For `ep.capture`, which has just begun one on `stream` and will `close` it."""
    with _lock:
        capture = capture_of(stream)
        assert capture is not None
        capture.is_ours, maybe_open[capture] = True, stream
    return capture


def close(capture: Capture | None) -> None:
    with _lock:
        if capture is not None:
            maybe_open.pop(capture, None)


def open_captures() -> list[Capture]:
    """Of any thread. Another framework's is known only from its first call on."""
    with _lock:
        for capture, stream in [*maybe_open.items()]:
            status, number, *_ = checked(driver.cuStreamGetCaptureInfo(stream.ptr))
            if not status or _by_number.get(int(number)) is not capture:
                del maybe_open[capture]
        return [*maybe_open]


def is_capturing(device: int) -> bool:
    """Whether this thread's current stream is, in CuPy or in PyTorch."""
    current = streams.current_on(device)
    both = current.cupys(), current.torchs()
    return any(stream is not None and stream.ptr and stream.is_capturing() for stream in both)


def release_dead_graphs() -> None:
    # The arrays' destructors may free to the driver, in the midst of a later capture.
    with _lock, streams.RelaxedCapture():
        for number in [n for n, one in _by_number.items() if one.release_if_graph_is_gone()]:
            maybe_open.pop(_by_number.pop(number), None)
