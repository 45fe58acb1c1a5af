"""For adapters: runs calls as if they were operations of the caller's own framework."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ..plan.sizes import FP8
from . import streams
from .arrays import View, as_cupy
from .devices import Gpu
from .dlpack import Fp8Array
from .libraries import cupy
from .submission import Submission, memory_is_borrowed


def framework_of(array: Any) -> str:
    """Whatever is neither PyTorch's nor JAX's gets CuPy arrays."""
    for name, kind in (("torch", "Tensor"), ("jax", "Array")):
        if name in sys.modules and isinstance(array, getattr(sys.modules[name], kind)):
            return name
    return "cupy"


def current_stream(framework: str, device: int) -> Any:
    if framework == "torch":
        return streams.of_torch(device)
    return cupy.cuda.get_current_stream(device)


class Operation:
    """One adapter call, which may be enqueued in several `step`s. Inside those, CuPy works on its
    stream and, for a PyTorch caller, in PyTorch's memory.
    """

    def __init__(self, gpu: Gpu, like: Any, stream: Any = None) -> None:
        self.framework = framework_of(like)
        self.stream = stream or streams.default_for(like, gpu.index)
        self.allocations: list[Any] = []
        self._gpu = gpu
        self._work: Any = None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        allocate = cupy.cuda.get_allocator()

        def allocate_and_note(nbytes: int) -> Any:
            memory = self._from_torch(nbytes) if self.framework == "torch" else allocate(nbytes)
            self.allocations.append(memory)
            return memory

        # PyTorch's graphs reuse one layer's memory for the next, which holding it would prevent.
        token = memory_is_borrowed.set(self.framework == "torch")
        outer, self._work = self._work, Submission(self._gpu, self.stream)
        try:
            with self._work, cupy.cuda.using_allocator(allocate_and_note):
                self._work.hold_in_graph(self.allocations)
                yield
        finally:
            self._work = outer
            memory_is_borrowed.reset(token)

    def view(self, name: str, array: Any) -> View:
        return self._work.view(name, array)

    def take(self, name: str, array: Any) -> Any:
        """The caller's array as CuPy's, without a copy. None stays None."""
        return None if array is None else as_cupy(self.view(name, array))

    def give(self, array: Any) -> Any:
        """A CuPy array as the caller's, without a copy. None stays None."""
        if array is None or self.framework == "cupy":
            return array
        if self.framework == "jax":
            return sys.modules["jax"].dlpack.from_dlpack(array)
        torch = sys.modules["torch"]
        if 0 in array.shape:
            dtype = getattr(torch, FP8 if isinstance(array, Fp8Array) else array.dtype.name)
            return torch.empty(array.shape, dtype=dtype, device=f"cuda:{self._gpu.index}")
        return torch.from_dlpack(array.__dlpack__(stream=-1))

    def _from_torch(self, nbytes: int) -> Any:
        torch, device = sys.modules["torch"], self._gpu.index
        block = torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{device}")
        memory = cupy.cuda.UnownedMemory(block.data_ptr(), nbytes, block, device)
        return cupy.cuda.MemoryPointer(memory, 0)
