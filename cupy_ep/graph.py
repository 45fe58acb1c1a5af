"""CUDA graphs that own their memory."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .calls.handles import note_run
from .calls.turns import seen
from .compilers import untraced
from .errors import Error
from .runtime import captures, streams
from .runtime.devices import Gpu, current_gpu
from .runtime.libraries import cupy
from .runtime.submission import Submission

_thread = threading.local()


@untraced
class Graph:
    """What `capture` recorded."""

    _capture: captures.Capture

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._graph: Any = None

    def __del__(self) -> None:
        # The garbage collector may come in the midst of a strict capture, and so end it.
        if self._graph is not None and not sys.is_finalizing():
            with streams.RelaxedCapture():
                self._graph = None

    def launch(self, stream: Any = None) -> None:
        """Replays on `stream`, or on CuPy's current one. It is ordered like a call."""
        if self._graph is None:
            raise Error("this graph cannot be launched: its capture has not ended, or it failed")
        recorded = self._capture
        with Submission(self._gpu, "cupy_ep.launch", stream) as work:
            if work.capture:
                raise Error("a graph's launch cannot be part of a capture: make its calls instead")
            for endpoint, turn in recorded.turns.items():
                endpoint.enter(work, resumes=seen(turn.resumes))
            work.order_with_named(recorded.named.values())
            work.order(recorded.footprint)
            self._graph.launch(work.stream)
            for endpoint, turn in recorded.turns.items():
                endpoint.turn.started = seen(turn.started)
            for handle, tokens in recorded.fills.items():
                note_run(handle, tokens)
            work.record(recorded.footprint, [endpoint.memory for endpoint in recorded.turns])


@untraced
@contextlib.contextmanager
def capture(stream: Any = None) -> Iterator[Graph]:
    """Records the GPU work of the block, CuPy's and cupy_ep's, without running it.

    Every CuPy array allocated in the block, and every array passed to cupy_ep in it, lives as long
    as the graph. `stream` is CuPy's current stream in the block; by default a private one.
    """
    gpu = current_gpu()
    cupy.cuda.runtime.setDevice(gpu.index)  # A new thread has no context.
    stream = _private_stream(gpu) if stream is None else streams.as_stream(stream, gpu.index)
    if stream.ptr == 0:
        raise ValueError("stream must not be the default stream, which CUDA cannot capture")
    if (
        getattr(_thread, "is_capturing", False)
        or captures.is_capturing(gpu.index)
        or stream.is_capturing()
    ):
        raise Error("a capture cannot start inside another")

    graph, outer = Graph(gpu), cupy.cuda.get_current_stream()
    try:
        _thread.is_capturing = True
        with stream:
            stream.begin_capture()
            graph._capture = recorded = captures.adopt(stream)
            with _keeping_allocations(recorded.kept):
                yield graph
            # Whoever launches it goes on to read its results with their own framework.
            recorded.footprint.leads |= recorded.footprint.follows
            graph._graph = stream.end_capture()
    except BaseException:
        # The block's own exception says more than CUDA's complaint, also if no capture had begun.
        with contextlib.suppress(RuntimeError):
            stream.end_capture()
        raise
    finally:
        _thread.is_capturing = False
        captures.close(getattr(graph, "_capture", None))
        outer.use()  # Leaving `with stream` forgets a stream that was made current by use().


def _private_stream(gpu: Gpu) -> Any:
    # Always the same one: CuPy's pool reuses memory only on the stream that allocated it.
    by_gpu = _thread.__dict__.setdefault("streams", {})
    if gpu not in by_gpu:
        by_gpu[gpu] = cupy.cuda.Stream(non_blocking=True)
    return by_gpu[gpu]


def _keeping_allocations(kept: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Otherwise a dropped array goes back to the pool, and a replay overwrites its next owner."""
    allocate = cupy.cuda.get_allocator()

    def allocate_and_keep(nbytes: int) -> Any:
        memory = allocate(nbytes)
        kept.append(memory)
        return memory

    return cupy.cuda.using_allocator(allocate_and_keep)
