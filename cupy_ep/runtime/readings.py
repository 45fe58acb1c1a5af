"""What a call needs to know of a CuPy array or a PyTorch tensor, read as quickly as it can be."""

from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

# The frameworks, as bits of a set.
CUPY, TORCH, OTHER = 1, 2, 4
RESULT = 8  # With CUPY, for an array of the class in exports.py.

# All of an array but its address, in the framework's own terms, which are the quickest to get:
# framework, shape, dtype, strides unless it is contiguous (PyTorch's count items), and GPU.
Kind = tuple[int, tuple[int, ...], Any, tuple[int, ...] | None, int | None]
# With its address, and the address and the size of the allocation that it keeps alive.
Reading = tuple[Kind, int, int, int]


def read_cupy(array: Any, dtype: str | None = None, framework: int = CUPY) -> Reading:
    pointer = array.data
    strides, memory = None if array._c_contiguous else array.strides, pointer.mem
    kind = framework, array.shape, dtype or array.dtype, strides, pointer.device_id
    return kind, pointer.ptr, memory.ptr, memory.size


class _Interned(tuple[Any, ...]):
    """Equal ones are the same object, which is quicker to hash than its items."""

    __slots__ = ()
    __hash__ = object.__hash__


_intern = lru_cache(maxsize=4096)(_Interned)

NO_ARRAY: Any = _intern((None, 0, 0, 0))


def read_result(array: Any, dtype: str | None = None) -> Any:
    return _intern(read_cupy(array, dtype, CUPY | RESULT))


# For each Dispatched whose arrays are all of the class in exports.py, their readings.
of_results: WeakKeyDictionary[Any, tuple[Reading, ...]] = WeakKeyDictionary()


def read_tensor(tensor: Any) -> Reading:
    strides, storage = None if tensor.is_contiguous() else tensor.stride(), tensor.untyped_storage()
    kind = TORCH, tensor.shape, tensor.dtype, strides, tensor.get_device()
    return kind, tensor.data_ptr(), storage.data_ptr(), storage.nbytes()
