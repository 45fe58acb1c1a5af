"""One DeepEP call as an operation of the caller's framework: its stream, memory and arrays."""

from __future__ import annotations

import contextlib
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from .. import Error, Fp8Array, Handle
from .checks import dtype_of, require_form, require_on_gpu

_FP8 = Fp8Array.dtype


def load_cupy() -> Any:
    """Not at import, which must work without it."""
    return importlib.import_module("cupy")


def _is_of(array: Any, module: str, kind: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), kind, ()))


def operation_for(like: Any, device: int, side_stream: Any, kept: list[Any]) -> Operation:
    """It runs on `side_stream`, or if that is None on the current stream of `like`'s framework."""
    if _is_of(like, "torch", "Tensor"):
        return _TorchOperation(device, side_stream)
    return _CupyOperation(device, side_stream, kept, gives_jax=_is_of(like, "jax", "Array"))


def current_stream(framework: str, device: int) -> int:
    if framework == "torch":
        return sys.modules["torch"].cuda.current_stream(device).cuda_stream
    return load_cupy().cuda.get_current_stream(device).ptr


class Operation(ABC):
    """It may be enqueued in several `step`s.

    Attributes:
        xp: The framework's module, for the functions that PyTorch and CuPy spell alike.
        native: The arguments with which a native call works on this stream and memory.
    """

    framework: str
    xp: Any
    stream: Any

    @property
    def native(self) -> dict[str, Any]:
        return {"stream": self.stream, "allocator": self.for_native}

    def for_native(self, shape: tuple[int, ...], dtype: str) -> Any:
        """An empty array that a native call is going to use."""
        return self.empty(shape, dtype)

    @abstractmethod
    def step(self) -> contextlib.AbstractContextManager[Any]:
        """Inside it, the framework works on `stream`."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Inside a step."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    @abstractmethod
    def arange(self, stop: int, step: int = 1) -> Any:
        """Of int32."""

    @abstractmethod
    def masked(self, array: Any, mask: Any, value: int) -> Any:
        """A copy with `value` wherever `mask` is set."""

    @abstractmethod
    def sorted_rows(self, array: Any) -> Any: ...

    @abstractmethod
    def from_host(self, values: list[int]) -> Any: ...

    @abstractmethod
    def _own(self, name: str, array: Any) -> Any: ...

    def take(self, name: str, array: Any, shape: tuple[int | None, ...], *dtypes: str) -> Any:
        """A caller's array, checked, as this framework's and without a copy."""
        require_on_gpu(name, array)
        require_form(name, own := self._own(name, array), shape, *dtypes)
        return own

    def rows(self, name: str, array: Any, *dtypes: str) -> Any:
        """The same for a matrix that only the native API reads: CuPy could not take FP8."""
        if not hasattr(array, "dtype") or not hasattr(array, "shape"):
            return self.take(name, array, (None, None), *dtypes)
        require_on_gpu(name, array)
        require_form(name, array, (None, None), *dtypes)
        return array

    def give(self, array: Any) -> Any:
        """As the caller gets it. None stays None."""
        return array

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any:
        array = self.empty(shape, dtype)
        array[...] = 0
        return array

    def copy(self, array: Any, dtype: str | None = None) -> Any:
        copy = self.empty(tuple(array.shape), dtype or dtype_of(array))
        copy[...] = array
        return copy

    def protect(self, arrays: Any) -> list[Any]:
        """For the caller's arrays in a call on a side stream, which their pool knows nothing of.

        Returns those that have to be held until the call is done.
        """
        return [arrays]


class _TorchOperation(Operation):
    framework = "torch"

    def __init__(self, device: int, side_stream: Any) -> None:
        self.xp = torch = sys.modules["torch"]
        self._device = torch.device("cuda", device)
        self.stream = self._callers = torch.cuda.current_stream(device)
        if side_stream is not None:
            self.stream = torch.cuda.ExternalStream(side_stream.ptr, device)
        cupys = load_cupy().cuda.get_current_stream(device)
        if cupys.ptr and cupys.is_capturing() and not torch.cuda.is_current_stream_capturing():
            raise Error(
                "on tensors, deep_ep does some of its work in PyTorch, which CuPy's capture "
                "would lack: use torch.cuda.graph"
            )

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        with self.xp.cuda.stream(self.stream), self.xp.no_grad():
            yield

    def is_capturing(self) -> bool:
        return self.xp.cuda.is_current_stream_capturing()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        tensor = self.xp.empty(shape, dtype=getattr(self.xp, dtype), device=self._device)
        if self.stream is not self._callers:
            tensor.record_stream(self._callers)
        return tensor

    def arange(self, stop: int, step: int = 1) -> Any:
        return self.xp.arange(0, stop, step, dtype=self.xp.int32, device=self._device)

    def masked(self, array: Any, mask: Any, value: int) -> Any:
        return array.masked_fill(mask, value)

    def sorted_rows(self, array: Any) -> Any:
        return array.sort(dim=1).values

    def from_host(self, values: list[int]) -> Any:
        return self.xp.tensor(values, device=self._device)

    def _own(self, name: str, array: Any) -> Any:
        if not isinstance(array, self.xp.Tensor):
            return self.xp.from_dlpack(
                array if hasattr(array, "__dlpack__") else load_cupy().asarray(array)
            )
        if array.device != self._device:
            raise ValueError(f"{name} must be on {self._device}, got a tensor on {array.device}")
        if array.numel() and not array.untyped_storage().nbytes():
            raise ValueError(f"{name} must have memory, got an array whose storage was freed")
        return array

    def protect(self, arrays: Any) -> list[Any]:
        if isinstance(arrays, tuple | list):
            return [foreign for array in arrays for foreign in self.protect(array)]
        array = arrays.array if isinstance(arrays, Handle) else arrays
        if not isinstance(array, self.xp.Tensor) or not array.is_cuda:
            return [array] if hasattr(array, "shape") else []
        array.record_stream(self.stream)
        # That does nothing to a tensor in another framework's memory.
        return [] if array.untyped_storage().resizable() else [array]


class _CupyOperation(Operation):
    """Also for JAX's arrays, and for those of any other framework, which get CuPy's back."""

    framework = "cupy"

    def __init__(self, device: int, side_stream: Any, kept: list[Any], gives_jax: bool) -> None:
        self.xp = cupy = load_cupy()
        self.stream = side_stream or cupy.cuda.get_current_stream(device)
        self._device, self._kept, self._gives_jax = device, kept, gives_jax
        self._allocate = cupy.cuda.get_allocator()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        cuda = self.xp.cuda
        with cuda.Device(self._device):
            outer = cuda.get_current_stream()
            try:
                self.stream.use()
                with cuda.using_allocator(self._allocate_temporary):
                    yield
            finally:
                outer.use()

    def _allocate_temporary(self, nbytes: int) -> Any:
        memory = self._allocate(nbytes)
        # CuPy's own capture would let a replay write to it after it has gone back to the pool.
        if self.is_capturing():
            self._kept.append(memory)
        return memory

    def is_capturing(self) -> bool:
        return bool(self.stream.ptr) and self.stream.is_capturing()

    def for_native(self, shape: tuple[int, ...], dtype: str) -> Any:
        """A graph keeps what its native calls use, and only for as long as it lives."""
        with self.xp.cuda.using_allocator(self._allocate):
            return self.empty(shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        if dtype == _FP8:
            return Fp8Array(self.xp.empty(shape, "uint8"))
        return self.xp.empty(shape, dtype)

    def arange(self, stop: int, step: int = 1) -> Any:
        return self.xp.arange(0, stop, step, dtype="int32")

    def masked(self, array: Any, mask: Any, value: int) -> Any:
        return self.xp.where(mask, array.dtype.type(value), array)

    def sorted_rows(self, array: Any) -> Any:
        return self.xp.sort(array, axis=1)

    def from_host(self, values: list[int]) -> Any:
        return self.xp.asarray(values)

    def _own(self, name: str, array: Any) -> Any:
        if isinstance(array, self.xp.ndarray) or not hasattr(array, "__dlpack__"):
            return self.xp.asarray(array)
        return self.xp.from_dlpack(array.detach() if _is_of(array, "torch", "Tensor") else array)

    def give(self, array: Any) -> Any:
        if array is None or not self._gives_jax:
            return array
        return sys.modules["jax"].dlpack.from_dlpack(array)
