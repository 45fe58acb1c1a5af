"""CuPy, the driver, NVRTC and NVSHMEM on the simulator, so that the public API runs without a GPU.

The seam is runtime/libraries.py: nothing else in cupy_ep is replaced.
"""

import contextlib
import ctypes
import gc
import sys
import tempfile
from types import SimpleNamespace

import pytest

from cupy_ep import compilers, graph
from cupy_ep.runtime import bootstrap, captures, libraries
from cupy_ep.runtime.arrays import readers
from cupy_ep.runtime.symmetric import Heap

from . import modules, nvshmem, tasks

TORCH = "torch", compilers._DYNAMO
_WITH_CACHES = "cupy_ep.runtime.", "cupy_ep.placement"


@contextlib.contextmanager
def simulated_cuda(seed=0):
    """The seed chooses which streams lag behind, and how each kernel's warps interleave."""
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory() as cache,
        tasks.Gpus(seed) as gpus,
    ):
        patch.setenv("CUPY_EP_CACHE_DIR", cache)
        patch.setattr(tasks, "gpus", gpus)
        for name, module in modules.make().items():
            patch.setitem(sys.modules, name, module)
        loader = SimpleNamespace(**vars(ctypes) | {"CDLL": nvshmem.host_library})
        patch.setattr(libraries, "ctypes", loader)
        patch.setattr(Heap, "running", None)
        patch.setattr(bootstrap.Start, "latest", None)
        patch.setattr(bootstrap.Start, "settings", {})
        for name in TORCH:  # Its streams would be a real GPU's.
            patch.delitem(sys.modules, name, raising=False)
        _forget_the_gpu()
        try:
            yield gpus
        finally:
            gc.collect()
            _forget_the_gpu()


def _forget_the_gpu():
    for name, module in [*sys.modules.items()]:
        for value in [*vars(module).values()] if name.startswith(_WITH_CACHES) else ():
            if isinstance(value, libraries._Library):
                value.__dict__ = {"_module": value._module}
            elif hasattr(value, "cache_clear") and name != libraries.__name__:
                value.cache_clear()
    for state in (readers, captures._by_number, captures.maybe_open, graph._thread.__dict__):
        state.clear()
