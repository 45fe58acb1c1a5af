"""Any framework's GPU array as a kind and an address; and new arrays for results."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from ..compilers import ADVICE
from ..plan.checks import dtype_name
from ..plan.formats import ArraySpec
from ..plan.plans import Description
from ..plan.sizes import FP8, ITEM_BYTES
from .dlpack import CUDA_DEVICE_TYPES, Fp8Array, tensor_in
from .exports import result_type
from .libraries import cupy
from .readings import NO_ARRAY, OTHER, TORCH, Kind, Reading, read_cupy, read_tensor


class Imported:
    """An array that came through DLPack or the CUDA array interface."""

    def __init__(self, reading: Reading, owner: Any) -> None:
        self._reading, self._owner = reading, owner  # The owner keeps the memory alive.


def borrowed(array: Any) -> Imported:
    """Its memory, which is not held: the owner reuses it only in the call's stream's order."""
    if isinstance(array, Imported):
        return array
    if is_tensor(array):
        kind, address, *_ = readers[type(array)](array)
        _, shape, dtype, strides, device = kind
        strides = strides and tuple(stride * array.element_size() for stride in strides)
        kind = OTHER, tuple(shape), dtype_name(dtype), strides, device
    else:
        kind, address, *_ = _from_capsule(array.__dlpack__())._reading
    return Imported((kind, address, address, 0), None)


class _Readers(dict[type, Callable[[Any], Reading]]):
    """By an array's type."""

    def __missing__(self, array_type: type) -> Callable[[Any], Reading]:
        known: list[tuple[Any, Any]] = [
            (type(None), lambda _: NO_ARRAY),
            ((Imported, result_type()), attrgetter("_reading")),
            (cupy.ndarray, read_cupy),
            (Fp8Array, _read_fp8),
            (getattr(sys.modules.get("torch"), "Tensor", ()), read_tensor),
        ]
        fitting = (reader for kinds, reader in known if issubclass(array_type, kinds))
        return self.setdefault(array_type, next(fitting, _not_directly))


def _read_fp8(array: Fp8Array) -> Reading:
    return getattr(array.bytes, "_fp8_reading", None) or read_cupy(array.bytes, FP8)


def _not_directly(array: Any) -> Reading:
    raise RuntimeError("it has to be imported first")


readers = _Readers()


def is_tensor(array: Any) -> bool:
    return readers[type(array)] is read_tensor


def require_no_grad(what: str, names: Sequence[str], arrays: Sequence[Any]) -> None:
    """For work that has no backward pass, which would otherwise cut the gradients off silently."""
    torch = sys.modules.get("torch")
    for name, array in zip(names, arrays, strict=True) if torch else ():
        if torch and getattr(array, "requires_grad", False) and torch.is_grad_enabled():
            raise ValueError(
                f"{name} must not require grad, since {what} has no backward pass: call it under "
                f"torch.no_grad(), or pass {name}.detach()"
            )


def needs_import(array: Any) -> bool:
    return readers[type(array)] is _not_directly


def interface_stream(array: Any) -> int | None:
    """The stream that an array names, if it has only the CUDA array interface."""
    if hasattr(array, "__dlpack__"):
        return None
    return getattr(array, "__cuda_array_interface__", {}).get("stream")


@lru_cache(maxsize=1024)
def describe(name: str, kind: Kind, device: int) -> Description:
    framework, shape, dtype, strides, place = kind
    if framework == TORCH and place == -1:
        raise TypeError(f"{name} must be on the GPU, got a Tensor on the host")
    if place not in (None, device):
        where = f"GPU {place}" if place is not None and place >= 0 else "the host"
        raise ValueError(f"{name} must be on GPU {device}, got an array on {where}")
    is_swapped = isinstance(dtype, np.dtype) and not dtype.isnative
    dtype = dtype.str if is_swapped else dtype_name(dtype)
    # UE8M0 scales are moved as the bytes that they are.
    dtype = "uint8" if dtype == "float8_e8m0fnu" else dtype
    item_bytes = ITEM_BYTES.get(dtype, 1)  # No call takes any other dtype.
    if framework == TORCH and strides:
        strides = tuple(stride * item_bytes for stride in strides)
    return Description(tuple(shape), dtype, item_bytes, strides)


def imported(name: str, array: Any, dlpack_stream: int) -> Imported:
    """`dlpack_stream` is for the producer to order its work before."""
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(f"{name} must be a concrete array, got a tracer; {ADVICE}")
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
    return _from_capsule(array.__dlpack__(stream=stream))


def _from_capsule(capsule: Any) -> Imported:
    tensor = tensor_in(capsule)
    item_bytes = tensor.bits * tensor.lanes // 8
    strides = None
    if tensor.strides:
        # CuPy divides a negative stride as if it were unsigned. Wrapping around undoes that.
        strides = [ctypes.c_int64(s * item_bytes).value for s in tensor.strides[: tensor.ndim]]
    layout = tuple(tensor.shape[: tensor.ndim]), tensor.dtype, item_bytes, strides
    address = tensor.data and tensor.data + tensor.byte_offset
    return Imported(_foreign_reading(*layout, tensor.device_id, address), capsule)


def _from_interface(array: Any) -> Imported:
    interface = array.__cuda_array_interface__
    # The interface has no name for bfloat16, but the array itself may.
    own = getattr(array, "dtype", None)
    dtype = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
    address = interface["data"][0] or 0
    device = cupy.cuda.runtime.pointerGetAttributes(address).device if address else None
    layout = tuple(interface["shape"]), dtype, dtype.itemsize, interface.get("strides")
    return Imported(_foreign_reading(*layout, device, address), array)


def _foreign_reading(
    shape: tuple[int, ...],
    dtype: Any,
    item_bytes: int,
    strides: Any,
    device: int | None,
    address: int,
) -> Reading:
    strides = _unless_contiguous(shape, strides, item_bytes)
    first, end = Description(shape, "", item_bytes, strides).extent
    return (OTHER, shape, dtype, strides, device), address, address + first, end - first


def _unless_contiguous(shape: tuple[int, ...], strides: Any, step: int) -> tuple[int, ...] | None:
    if strides is not None and 0 not in shape:
        for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
            if extent > 1 and stride != step:
                return tuple(strides)
            step *= extent
    return None


def cupys_dtype(name: str) -> Any:
    return np.dtype("uint8" if name == FP8 else name)


def new_array(spec: ArraySpec, pointer: Any = None) -> Any:
    """A contiguous one at `pointer`, or in new memory."""
    array = result_type()(spec.shape, cupys_dtype(spec.dtype), pointer)
    return Fp8Array(array) if spec.dtype == FP8 else array
