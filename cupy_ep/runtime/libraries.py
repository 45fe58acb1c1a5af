"""The CUDA libraries, imported on first use: Config and the reference work without them."""

import ctypes
import importlib
from functools import cache
from typing import Any

from ..errors import Error


class _Library:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        try:
            module = importlib.import_module(self._module)
        except ImportError as error:
            raise Error(
                f"cannot import {self._module} ({error}): install cupy_ep with the extra for "
                "your driver, [cu13] or [cu12]"
            ) from error
        value = getattr(module, name)
        setattr(self, name, value)
        return value


cupy: Any = _Library("cupy")
core: Any = _Library("cuda.core")
driver: Any = _Library("cuda.bindings.driver")
nvrtc: Any = _Library("cuda.bindings.nvrtc")
nvjitlink: Any = _Library("cuda.bindings.nvjitlink")
nvtx: Any = _Library("cupy.cuda.nvtx")
pathfinder: Any = _Library("cuda.pathfinder")
# Not nvshmem.core, which imports PyTorch when it is installed.
nvshmem: Any = _Library("nvshmem.bindings")


@cache
def nvshmem_host() -> Any:
    """Through ctypes, which lets go of the GIL while a call waits for other ranks. The bindings
    hold it, and so stop a deadline, or a communicator that sends from a thread.
    """
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path)
    library.nvshmem_malloc.argtypes = library.nvshmem_free.argtypes = [ctypes.c_size_t]
    library.nvshmem_malloc.restype = ctypes.c_size_t
    return library


def nvshmem_version() -> tuple[int, ...]:
    """Of the library that is loaded."""
    parts = [ctypes.c_int() for _ in range(3)]
    nvshmem_host().nvshmemx_vendor_get_version_info(*map(ctypes.pointer, parts))
    return tuple(part.value for part in parts)


def checked(result: tuple[Any, ...]) -> Any:
    """Unpacks the (status, values...) of a cuda.bindings call."""
    if result[0]:
        raise Error(f"a CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]
