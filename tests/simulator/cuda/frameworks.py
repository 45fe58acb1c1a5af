"""The real PyTorch and JAX on the simulator, with their arrays on the host taken for the GPU's.

Their own work runs at once, so every call runs to its end before it returns. That shows what their
compilers make of the calls, and nothing of streams or of graphs.
"""

import contextlib
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest

from cupy_ep.runtime import arrays
from cupy_ep.runtime.readings import read_tensor
from cupy_ep.runtime.submission import Submission

from . import TORCH, simulated_cuda, streams

_DLPACK_HOST = 1


def _read_as_on_gpu(tensor):
    (*kind, _), *addresses = read_tensor(tensor)
    return (*kind, 0), *addresses


def _import_as_on_gpu(from_dlpack, name, array, stream):
    if array.__dlpack_device__()[0] == _DLPACK_HOST:
        return arrays._from_capsule(array.__dlpack__())
    return from_dlpack(name, array, stream)


def _then_finish(leave):
    def __exit__(work, *exception):
        leave(work, *exception)
        if not work.capture:
            streams.synchronize()

    return __exit__


@contextlib.contextmanager
def simulated_frameworks(seed=0):
    torch = {name: sys.modules[name] for name in TORCH if name in sys.modules}
    with simulated_cuda(seed), pytest.MonkeyPatch.context() as patch:
        sys.modules.update(torch)
        patch.setattr(arrays, "read_tensor", _read_as_on_gpu)
        patch.setattr(arrays, "_from_dlpack", partial(_import_as_on_gpu, arrays._from_dlpack))
        patch.setattr(Submission, "__exit__", _then_finish(Submission.__exit__))
        if find_spec("jax"):
            # On a GPU, too, a jitted function has enqueued its work when it returns.
            import_module("jax").config.update("jax_cpu_enable_async_dispatch", False)
            patch.setattr("cupy_ep.jax.primitive.PLATFORM", "cpu")
            patch.setattr("cupy_ep.jax.primitive.stream_of", lambda context: 0)
        yield
