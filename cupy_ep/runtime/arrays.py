"""Any framework's GPU array as an address, a shape and a dtype; and new arrays for results."""

import ctypes
import math
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..plan.formats import ArraySpec
from ..plan.sizes import FP8
from .dlpack import CUDA_DEVICE_TYPES, Fp8Array, tensor_in
from .exports import result_type
from .libraries import cupy


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str
    item_bytes: int
    strides: tuple[int, ...] | None  # In bytes; None if the array is C-contiguous.
    device: int | None  # None if an empty array does not say.
    owner: Any  # Keeps the memory alive.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def at_least_1d(self) -> "View":
        return self if self.shape else self._replace(shape=(1,))

    def is_dense(self, alignment: int) -> bool:
        return not self.nbytes or (self.strides is None and self.address % alignment == 0)

    def require_apart(self, name: str, inputs: Mapping[str, "View"]) -> None:
        """For dense arrays."""
        end = self.address + self.nbytes
        for input_name, other in inputs.items():
            if max(self.address, other.address) < min(end, other.address + other.nbytes):
                raise ValueError(f"{name} must not overlap an input, got memory of {input_name}")

    def require_column_major(self, name: str, column_stride: int) -> None:
        """As `new_column_major` makes it."""
        column = column_stride * self.item_bytes
        wanted = (self.shape[-1] * column, self.item_bytes, column)[-len(self.shape) :]
        dense = [self.item_bytes * math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))]
        found = zip(self.shape, self.strides or dense, wanted, strict=True)
        if self.nbytes and any(extent > 1 and got != stride for extent, got, stride in found):
            raise ValueError(f"{name} must have the strides {wanted}, got {self.strides}")


def view_of(name: str, array: Any, dlpack_stream: int) -> View:
    """`dlpack_stream` is for the producer to order its work before; -1 asks for nothing."""
    if isinstance(array, cupy.ndarray):
        return _view_of_cupy(array, _name_of(array.dtype))
    if isinstance(array, Fp8Array):
        return _view_of_cupy(array.bytes, FP8)
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(f"{name} must be a concrete array, got a tracer: call this outside jax.jit")
    if hasattr(array, "__dlpack__"):
        return _view_of_dlpack(name, array, dlpack_stream)
    if hasattr(array, "__cuda_array_interface__"):
        return _view_of_interface(array)
    raise TypeError(
        f"{name} must be a GPU array with __dlpack__ or __cuda_array_interface__, "
        f"got {type(array).__name__}"
    )


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else dtype.str


def _view_of_cupy(array: Any, dtype: str) -> View:
    strides = None if array.flags.c_contiguous else array.strides
    memory = array.data
    return View(memory.ptr, array.shape, dtype, array.itemsize, strides, memory.device_id, array)


def _view_of_dlpack(name: str, array: Any, stream: int) -> View:
    if array.__dlpack_device__()[0] not in CUDA_DEVICE_TYPES:
        raise TypeError(f"{name} must be on the GPU, got a {type(array).__name__} on the host")
    if getattr(array, "requires_grad", False):
        array = array.detach()  # PyTorch exports no other kind.
    capsule = array.__dlpack__(stream=stream)
    tensor = tensor_in(capsule)
    item_bytes = tensor.bits * tensor.lanes // 8
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = None
    if tensor.strides:
        # CuPy divides a negative stride as if it were unsigned. Wrapping around undoes that.
        strides = [ctypes.c_int64(s * item_bytes).value for s in tensor.strides[: tensor.ndim]]
    gaps = _unless_contiguous(shape, strides, item_bytes)
    address = tensor.data + tensor.byte_offset
    return View(address, shape, tensor.dtype, item_bytes, gaps, tensor.device_id, capsule)


def _view_of_interface(array: Any) -> View:
    interface = array.__cuda_array_interface__
    # The interface has no name for bfloat16, but the array itself may.
    own = getattr(array, "dtype", None)
    dtype = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
    address, shape = interface["data"][0], tuple(interface["shape"])
    device = cupy.cuda.runtime.pointerGetAttributes(address).device if address else None
    gaps = _unless_contiguous(shape, interface.get("strides"), dtype.itemsize)
    return View(address, shape, _name_of(dtype), dtype.itemsize, gaps, device, array)


def _unless_contiguous(shape: tuple[int, ...], strides: Any, step: int) -> tuple[int, ...] | None:
    if strides is not None and 0 not in shape:
        for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
            if extent > 1 and stride != step:
                return tuple(strides)
            step *= extent
    return None


def contiguous_copy(view: View) -> View:
    """On CuPy's current stream. Byte by byte, so that neither dtype nor alignment matters."""
    memory = cupy.cuda.UnownedMemory(view.address, view.nbytes, view.owner, view.device)
    strides = None if view.strides is None else (*view.strides, 1)
    pointer = cupy.cuda.MemoryPointer(memory, 0)
    copy = cupy.ndarray((*view.shape, view.item_bytes), "uint8", pointer, strides).copy()
    return view._replace(address=copy.data.ptr, strides=None, owner=copy)


def as_cupy(view: View) -> Any:
    """The same memory, for a dtype that CuPy has."""
    device = cupy.cuda.runtime.getDevice() if view.device is None else view.device
    memory = cupy.cuda.UnownedMemory(view.address, view.nbytes, view.owner, device)
    return cupy.ndarray(view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, 0), view.strides)


def new_array(spec: ArraySpec, pointer: Any = None) -> Any:
    """At `pointer`, or in new memory."""
    if spec.dtype == FP8:
        return Fp8Array(result_type()(spec.shape, "uint8", pointer))
    return result_type()(spec.shape, spec.dtype, pointer)


def new_column_major(spec: ArraySpec, column_stride: int, pointer: Any = None) -> Any:
    *batches, rows, columns = spec.shape
    storage = result_type()((*batches, columns, column_stride), spec.dtype, pointer)
    return storage[..., :rows].swapaxes(-1, -2)
