"""CUDA graphs that own their memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from .calls.endpoint import Endpoint, captured_endpoints
from .errors import Error
from .runtime import lifetimes, streams
from .runtime.devices import Gpu, current_gpu
from .runtime.libraries import cupy

_thread = threading.local()


class Graph:
    """What `capture` recorded."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._endpoints: set[Endpoint] = set()
        self._graph: Any = None

    def launch(self, stream: Any = None) -> None:
        """Replays on `stream`, or on CuPy's current one, after its buffers' earlier calls."""
        if self._graph is None:
            raise Error("this graph cannot be launched: its capture has not ended, or it failed")
        if stream is None:
            stream = cupy.cuda.get_current_stream(self._gpu.index)
        else:
            stream = streams.as_stream(stream, self._gpu.index)
        for endpoint in self._endpoints:
            endpoint.require_ready(replaying=True)
            endpoint.order.join(stream, streams.NOT_CAPTURING)
        self._graph.launch(stream)
        done = streams.new_event(stream)
        for endpoint in self._endpoints:
            endpoint.order.record(stream, streams.NOT_CAPTURING, done)


@contextlib.contextmanager
def capture(stream: Any = None) -> Iterator[Graph]:
    """Records the GPU work of the block, CuPy's and cupy_ep's, without running it.

    Every CuPy array allocated in the block, and every array passed to cupy_ep in it, lives as long
    as the graph. `stream` is CuPy's current stream in the block; by default a private one.
    """
    gpu = current_gpu()
    stream = _private_stream(gpu) if stream is None else streams.as_stream(stream, gpu.index)
    if stream.ptr == 0:
        raise ValueError("stream must not be the default stream, which CUDA cannot capture")
    if captured_endpoints.get() is not None or stream.is_capturing():
        raise Error("a capture cannot start inside another")

    graph = Graph(gpu)
    with stream:
        stream.begin_capture()
        number, cuda_graph = streams.capture_of(stream)
        token = captured_endpoints.set(graph._endpoints)
        try:
            with _keeping_allocations(lifetimes.kept_with_graph(number, cuda_graph)):
                yield graph
        except BaseException:
            # The block's own exception says more than CUDA's complaint about the capture.
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
            for endpoint in graph._endpoints:
                if endpoint.unreceived == number:
                    endpoint.unreceived = None
            raise
        finally:
            captured_endpoints.reset(token)
        graph._graph = stream.end_capture()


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
