"""What a call needs to know of a CuPy array or a PyTorch tensor, read as quickly as it can be."""

from functools import lru_cache
from typing import Any

from ..plan.plans import Description

# The frameworks, as bits of a set.
CUPY, TORCH, OTHER = 1, 2, 4
RESULT = 8  # With CUPY, for an array of the class in exports.py.

# All of an array but its address, in the framework's own terms, which are the quickest to get:
# framework, shape, dtype, item bytes, strides in bytes unless it is contiguous, and GPU.
Kind = tuple[int, tuple[int, ...], Any, int, tuple[int, ...] | None, int | None]
# The address and the size of the memory that an array keeps alive.
Allocation = tuple[int, int]
Reading = tuple[Kind, int, Allocation]


def read_cupy(array: Any, dtype: str | None = None, framework: int = CUPY) -> Reading:
    pointer = array.data
    strides, memory = None if array._c_contiguous else array.strides, pointer.mem
    kind = framework, array.shape, dtype or array.dtype, array.itemsize, strides, pointer.device_id
    return kind, pointer.ptr, (memory.ptr, memory.size)


class _Interned(tuple[Any, ...]):
    """Equal ones are the same object, which is quicker to hash than its items."""

    __slots__ = ()
    __hash__ = object.__hash__


_intern = lru_cache(maxsize=4096)(_Interned)


def read_result(array: Any, dtype: str | None = None) -> Any:
    return _intern(read_cupy(array, dtype, CUPY | RESULT))


def read_tensor(tensor: Any) -> Reading:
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
