"""Any framework's GPU array as a kind and an address; and new arrays for results."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..plan.checks import dtype_name
from ..plan.formats import ArraySpec
from ..plan.plans import Description
from ..plan.sizes import FP8
from .dlpack import CUDA_DEVICE_TYPES, Fp8Array, tensor_in
from .exports import result_type
from .libraries import cupy

# The frameworks, as bits of a set.
CUPY, TORCH, OTHER = 1, 2, 4

# All of an array but its address, in the framework's own terms, which are the quickest to get:
# framework, shape, dtype, item bytes, strides in bytes unless it is contiguous, and GPU.
Kind = tuple[int, tuple[int, ...], Any, int, tuple[int, ...] | None, int | None]
# The address and the size of the memory that an array keeps alive.
Allocation = tuple[int, int]
Reading = tuple[Kind, int, Allocation]


class Imported(NamedTuple):
    """An array that came through DLPack or the CUDA array interface."""

    reading: Reading
    owner: Any  # Keeps the memory alive.


def _read_cupy(array: Any, dtype: str | None = None) -> Reading:
    pointer = array.data
    strides, memory = None if array._c_contiguous else array.strides, pointer.mem
    kind = CUPY, array.shape, dtype or array.dtype, array.itemsize, strides, pointer.device_id
    return kind, pointer.ptr, (memory.ptr, memory.size)


def _read_fp8(array: Fp8Array) -> Reading:
    return _read_cupy(array.bytes, FP8)


def _read_tensor(tensor: Any) -> Reading:
    shape, item_bytes, strides = tensor.shape, tensor.itemsize, None
    if tensor.is_contiguous():
        end = tensor.nbytes
    else:
        strides = tuple(stride * item_bytes for stride in tensor.stride())
        _, end = Description(shape, "", item_bytes, strides).extent
    address, offset = tensor.data_ptr(), tensor.storage_offset() * item_bytes
    size = tensor.untyped_storage().nbytes()
    kind = TORCH, shape, tensor.dtype, item_bytes, strides, tensor.get_device()
    # A storage can be shrunk under its tensors, which keep their shapes and offsets.
    return kind, address if offset + end <= size else 0, (address - offset, size)


def _find_reader(array_type: type) -> Callable[[Any], Reading] | None:
    """None if such an array has to be imported first."""
    if issubclass(array_type, cupy.ndarray):
        return _read_cupy
    if issubclass(array_type, Fp8Array):
        return _read_fp8
    if issubclass(array_type, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _read_tensor
    return (lambda imported: imported.reading) if array_type is Imported else None


reader_of: Callable[[type], Callable[[Any], Reading] | None] = cache(_find_reader)


def is_tensor(array: Any) -> bool:
    return reader_of(type(array)) is _read_tensor


def interface_stream(array: Any) -> int | None:
    """The stream that an array names, if it has only the CUDA array interface."""
    if hasattr(array, "__dlpack__"):
        return None
    return getattr(array, "__cuda_array_interface__", {}).get("stream")


@lru_cache(maxsize=1024)
def describe(name: str, kind: Kind, device: int) -> Description:
    framework, shape, dtype, item_bytes, strides, place = kind
    if framework == TORCH and place == -1:
        raise TypeError(f"{name} must be on the GPU, got a Tensor on the host")
    if place not in (None, device):
        where = f"GPU {place}" if place is not None and place >= 0 else "the host"
        raise ValueError(f"{name} must be on GPU {device}, got an array on {where}")
    is_swapped = isinstance(dtype, np.dtype) and not dtype.isnative
    dtype = dtype.str if is_swapped else dtype_name(dtype)
    # UE8M0 scales are moved as the bytes that they are.
    dtype = "uint8" if dtype == "float8_e8m0fnu" else dtype
    return Description(tuple(shape), dtype, item_bytes, strides)


def imported(name: str, array: Any, dlpack_stream: int) -> Imported:
    """`dlpack_stream` is for the producer to order its work before."""
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(f"{name} must be a concrete array, got a tracer: call this outside jax.jit")
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(name, array, dlpack_stream)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_interface(array)
    raise TypeError(
        f"{name} must be a GPU array with __dlpack__ or __cuda_array_interface__, "
        f"got {type(array).__name__}"
    )


def _from_dlpack(name: str, array: Any, stream: int) -> Imported:
    if array.__dlpack_device__()[0] not in CUDA_DEVICE_TYPES:
        raise TypeError(f"{name} must be on the GPU, got a {type(array).__name__} on the host")
    capsule = array.__dlpack__(stream=stream)
    tensor = tensor_in(capsule)
    item_bytes = tensor.bits * tensor.lanes // 8
    strides = None
    if tensor.strides:
        # CuPy divides a negative stride as if it were unsigned. Wrapping around undoes that.
        strides = [ctypes.c_int64(s * item_bytes).value for s in tensor.strides[: tensor.ndim]]
    layout = tuple(tensor.shape[: tensor.ndim]), tensor.dtype, item_bytes, strides
    address = tensor.data and tensor.data + tensor.byte_offset
    return Imported(_reading(*layout, tensor.device_id, address), capsule)


def _from_interface(array: Any) -> Imported:
    interface = array.__cuda_array_interface__
    # The interface has no name for bfloat16, but the array itself may.
    own = getattr(array, "dtype", None)
    dtype = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
    address = interface["data"][0] or 0
    device = cupy.cuda.runtime.pointerGetAttributes(address).device if address else None
    layout = tuple(interface["shape"]), dtype, dtype.itemsize, interface.get("strides")
    return Imported(_reading(*layout, device, address), array)


def _reading(
    shape: tuple[int, ...],
    dtype: Any,
    item_bytes: int,
    strides: Any,
    device: int | None,
    address: int,
) -> Reading:
    strides = _unless_contiguous(shape, strides, item_bytes)
    first, end = Description(shape, "", item_bytes, strides).extent
    return (
        (OTHER, shape, dtype, item_bytes, strides, device),
        address,
        (address + first, end - first),
    )


def _unless_contiguous(shape: tuple[int, ...], strides: Any, step: int) -> tuple[int, ...] | None:
    if strides is not None and 0 not in shape:
        for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
            if extent > 1 and stride != step:
                return tuple(strides)
            step *= extent
    return None


def contiguous_copy(array: Description, address: int, device: int) -> Any:
    """On CuPy's current stream. Byte by byte, so that neither dtype nor alignment matters."""
    pointer = cupy.cuda.MemoryPointer(
        cupy.cuda.UnownedMemory(address, array.nbytes, None, device), 0
    )
    strides = None if array.strides is None else (*array.strides, 1)
    return cupy.ndarray((*array.shape, array.item_bytes), "uint8", pointer, strides).copy()


def new_array(spec: ArraySpec, pointer: Any = None) -> Any:
    """A contiguous one at `pointer`, or in new memory."""
    if spec.dtype == FP8:
        return Fp8Array(result_type()(spec.shape, "uint8", pointer))
    return result_type()(spec.shape, spec.dtype, pointer)
