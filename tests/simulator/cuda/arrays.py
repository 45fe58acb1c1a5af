"""CuPy's arrays: NumPy's operations, enqueued on the current stream."""

import math
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cupy_ep.runtime.dlpack import tensor_in

from . import memory
from .streams import Event, Queue, current_stream

_DLPACK_CUDA, _DLPACK_BFLOAT = 2, 4


class _At:
    """What NumPy needs to make an array at an address."""

    def __init__(self, address, shape, itemsize, strides, keeps=None):
        self._keeps = keeps
        self.__array_interface__ = {
            "data": (address or 512, False),
            "shape": shape,
            "strides": strides,
            "typestr": f"V{itemsize}",
            "version": 3,
        }


class ndarray(NDArrayOperatorsMixin):
    """`host` is the same memory, and does not keep it allocated: nor would a kernel."""

    __module__ = "cupy"
    base = None

    def __init__(self, shape, dtype="float64", memptr=None, strides=None):
        shape, dtype = tuple(np.atleast_1d(shape).astype(int).tolist()), np.dtype(dtype)
        self.data = memptr or memory.allocator()(math.prod(shape) * dtype.itemsize)
        self.host = np.asarray(_At(self.data.ptr, shape, dtype.itemsize, strides)).view(dtype)

    def _view(self, host):
        view = object.__new__(type(self))
        offset = host.ctypes.data - self.data.mem.ptr if self.data.mem.size else 0
        view.host, view.data = host, memory.MemoryPointer(self.data.mem, offset)
        view.base = self if self.base is None else self.base
        return view

    def __getattr__(self, name):
        if name in ("shape", "dtype", "itemsize", "strides", "nbytes", "size", "ndim", "flags"):
            return getattr(self.host, name)
        if name in ("view", "reshape", "swapaxes", "transpose"):
            return lambda *args: self._view(getattr(self.host, name)(*args))
        if name in ("astype", "copy", "sum", "all", "any"):
            return lambda *args, **options: compute(
                getattr(np.ndarray, name), self, *args, **options
            )
        raise AttributeError(name)

    def __setattr__(self, name, value):
        if name == "shape":
            name, value = "host", self.host.reshape(value)
        super().__setattr__(name, value)

    @property
    def _c_contiguous(self):
        return self.host.flags.c_contiguous

    @property
    def device(self):
        return SimpleNamespace(id=self.data.device_id)

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._view(self.host[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        target, value = self[index].host, getattr(value, "host", value)
        current_stream().queue.enqueue(lambda: np.copyto(target, value, "unsafe"))

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        result = compute(getattr(ufunc, method), *inputs)
        if out is None:
            return result
        out[0][...] = result
        return out[0]

    def __bool__(self):
        return bool(self.get())

    def tolist(self):
        return self.get().tolist()

    def get(self, stream=None):
        copy, host, queue = (
            np.empty(self.shape, self.dtype),
            self.host,
            (stream or current_stream()).queue,
        )
        queue.enqueue(lambda: np.copyto(copy, host))
        queue.synchronize()
        return copy

    def set(self, values):
        self[...] = values.copy()

    @property
    def __cuda_array_interface__(self):
        own = {"data": (self.data.ptr, False), "stream": current_stream().ptr or 1}
        return self.host.__array_interface__ | own

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, **options):
        if stream != -1 and Queue.at(stream or 0) is not current_stream().queue:
            (ready := Event()).record()
            Queue.at(stream or 0).wait_for(ready)
        is_bfloat = self.dtype == "bfloat16"
        at = _At(self.data.ptr, self.shape, self.itemsize, self.strides, self.data)
        capsule = np.asarray(at).view("uint16" if is_bfloat else self.dtype).__dlpack__()
        tensor = tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _DLPACK_BFLOAT if is_bfloat else tensor.code
        return capsule


def compute(function, *args, **options):
    """For a NumPy function whose result's shape does not depend on the values."""
    hosts = [getattr(arg, "host", arg) for arg in args]
    with np.errstate(all="ignore"):
        blanks = [np.zeros_like(arg.host) if isinstance(arg, ndarray) else arg for arg in args]
        like = np.asarray(function(*blanks, **options))
    result = ndarray(like.shape, like.dtype)
    target = result.host
    current_stream().queue.enqueue(lambda: np.copyto(target, function(*hosts, **options)))
    return result


def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return values
    array = compute(np.copy, np.array(values, dtype))
    current_stream().synchronize()
    return array


def from_dlpack(tensor):
    tensor.__dlpack__(stream=current_stream().ptr or 1)
    return tensor.array
