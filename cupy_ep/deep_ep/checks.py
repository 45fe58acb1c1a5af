"""Checks of the arguments that the native API does not get to see."""

import operator
from typing import Any

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's, for plain and managed memory.


def at_least(name: str, value: Any, low: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if (number := operator.index(value)) < low:
        raise ValueError(f"{name} must be at least {low}, got {number}")
    return number


def dtype_of(array: Any) -> str:
    return str(array.dtype).rpartition(".")[2]


def require_on_gpu(name: str, array: Any) -> None:
    if hasattr(array, "__dlpack_device__"):
        if array.__dlpack_device__()[0] not in _CUDA_DEVICE_TYPES:
            raise TypeError(f"{name} must be on the GPU, got a {type(array).__name__} on the host")
    elif not hasattr(array, "__cuda_array_interface__"):
        raise TypeError(f"{name} must be a GPU array, got {type(array).__name__}")


def require_form(name: str, array: Any, shape: tuple[int | None, ...], *dtypes: str) -> None:
    """None in `shape` stands for any extent, and no `dtypes` for any dtype."""
    if dtypes and dtype_of(array) not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(dtypes)}, got {dtype_of(array)}")
    extents = zip(shape, array.shape, strict=False)
    if len(array.shape) != len(shape) or any(wanted not in (None, got) for wanted, got in extents):
        wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise ValueError(f"{name} must have shape [{wanted}], got {list(array.shape)}")
