"""As much of PyTorch as the stream rule meets: tensors, a current stream of its own, and graphs."""

import contextlib
from functools import partial
from types import SimpleNamespace

from . import arrays, streams, tasks
from .streams import Stream, own, setting


def _current():
    return own("torch_stream", Stream.null)


@contextlib.contextmanager
def _as_cupys():
    """A graph's memory is PyTorch's to keep, and may be allocated during a strict capture."""

    def allocate(nbytes):
        with setting("mode", streams.RELAXED):
            pointer = tasks.gpus.pool.malloc(nbytes)
        if _current().is_capturing():
            own("graph_pool").append(pointer)
        return pointer

    with setting("streams", {own("device", 0): _current()}), setting("allocator", allocate):
        yield


class Tensor:
    requires_grad = False

    def __init__(self, array):
        self.array, self._storage_bytes = array, array.data.mem.size
        self.shape, self.dtype, self.itemsize = array.shape, array.dtype, array.itemsize
        self.nbytes = array.nbytes

    def is_contiguous(self):
        return self.array.flags.c_contiguous

    def stride(self):
        return tuple(stride // self.itemsize for stride in self.array.strides)

    def data_ptr(self):
        return self.array.data.ptr if self._storage_bytes else 0

    def untyped_storage(self):
        def resize_(nbytes):
            self._storage_bytes = nbytes

        return SimpleNamespace(
            data_ptr=lambda: self.array.data.mem.ptr if self._storage_bytes else 0,
            nbytes=lambda: self._storage_bytes,
            resize_=resize_,
        )

    def get_device(self):
        return self.array.data.device_id

    def copy_(self, other):
        with _as_cupys():
            self.array[...] = other.array
        return self

    def clone(self):
        with _as_cupys():
            return Tensor(self.array.copy())

    def __dlpack__(self, **options):
        with _as_cupys():
            return self.array.__dlpack__(**options)


def from_dlpack(array):
    array.__dlpack__(stream=_current().ptr or 1)
    return Tensor(array)


def empty_like(tensor):
    with _as_cupys():
        return Tensor(arrays.ndarray(tensor.shape, tensor.dtype))


class _CUDAGraph:
    def replay(self):
        self.graph.launch(_current())


@contextlib.contextmanager
def _graph(graph):
    streams.synchronize()
    graph.pool, stream = [], Stream(non_blocking=True)
    with setting("torch_stream", stream), setting("graph_pool", graph.pool):
        stream.begin_capture(streams.GLOBAL)
        try:
            yield
        finally:
            graph.graph = stream.end_capture()


_C = SimpleNamespace(_cuda_getCurrentRawStream=lambda device: _current().ptr)
cuda = SimpleNamespace(
    CUDAGraph=_CUDAGraph,
    Stream=lambda: Stream(non_blocking=True),
    current_stream=_current,
    graph=_graph,
    is_initialized=lambda: True,
    stream=partial(setting, "torch_stream"),
    synchronize=streams.synchronize,
)
