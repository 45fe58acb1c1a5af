"""The caller's framework: its memory, its streams and its kind of array."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from ..calls.call import Allocator, OwnAllocator
from ..plan.formats import ArraySpec
from ..runtime.arrays import is_tensor, new_array
from ..runtime.devices import Gpu, current_gpu
from ..runtime.libraries import cupy
from ..runtime.streams import RelaxedCapture, stream_at


class Framework:
    """CuPy, whose arrays the callers of all other frameworks get too."""

    allocator: Allocator | None = None
    # Whether it can keep a result's memory for a reader on another stream than the writer's.
    records_streams = False

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def current_stream(self) -> Any:
        """As a CuPy stream."""
        return self._gpu.streams.cupys()

    def own_stream(self, stream: Any) -> Any:
        return stream

    @contextlib.contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        """Inside it, that CuPy stream is the current one."""
        outer = self.current_stream()
        stream.use()
        try:
            yield
        finally:
            outer.use()

    def lend(self, arrays: Sequence[Any], stream: Any) -> list[Any]:
        """For arrays that are used on another stream than their own. Returns those that have to be
        held until that is done."""
        return [*arrays]

    def give(self, array: Any) -> Any:
        """As the caller gets it. None stays None."""
        return array

    def permuted(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes)

    def widened(self, array: Any) -> Any:
        return array.astype("int64")

    def repeated(self, item: Any, count: int) -> Any:
        return cupy.ndarray((count,), item.dtype, item.data, (0,))

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        if self.allocator is not None:
            return self.allocator(shape, dtype)
        with RelaxedCapture():
            return new_array(ArraySpec(shape, dtype))


class _Jax(Framework):
    def give(self, array: Any) -> Any:
        return None if array is None else sys.modules["jax"].dlpack.from_dlpack(array)


class _Torch(Framework):
    records_streams = True

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._torch = torch = sys.modules["torch"]
        empty, dtypes, device = torch.empty, vars(torch), torch.device("cuda", gpu.index)
        self.allocator = OwnAllocator(
            lambda shape, dtype: empty(shape, dtype=dtypes[dtype], device=device),
            torch.Tensor.data_ptr,
        )

    def current_stream(self) -> Any:
        return stream_at(self._gpu.streams.torchs_pointer() or 0, self._gpu.index)

    def own_stream(self, stream: Any) -> Any:
        if not stream.ptr:
            return self._torch.cuda.default_stream(self._gpu.index)
        return self._torch.cuda.ExternalStream(stream.ptr, self._gpu.index)

    @contextlib.contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        with self._torch.cuda.stream(self.own_stream(stream)):
            yield

    def lend(self, arrays: Sequence[Any], stream: Any) -> list[Any]:
        own = self.own_stream(stream)
        tensors = [array for array in arrays if is_tensor(array) and array.is_cuda]
        for tensor in tensors:
            tensor.record_stream(own)
        # That does nothing to a tensor in another framework's memory.
        return [tensor for tensor in tensors if not tensor.untyped_storage().resizable()]

    def permuted(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.permute(axes)

    def widened(self, array: Any) -> Any:
        return array.long()

    def repeated(self, item: Any, count: int) -> Any:
        return item.expand(count)


def framework_of(array: Any, gpu: Gpu) -> Framework:
    array_type: Any = type(array)
    return _framework_of(array_type, gpu)


@cache
def _framework_of(array_type: type, gpu: Gpu) -> Framework:
    for module, name, kind in ("torch", "Tensor", _Torch), ("jax", "Array", _Jax):
        if issubclass(array_type, getattr(sys.modules.get(module), name, ())):
            return kind(gpu)
    return Framework(gpu)


def likely_framework(gpu: Gpu | None = None) -> Framework:
    """For a call that has no array to go by."""
    gpu = gpu or current_gpu()
    uses_torch = gpu.streams.torchs_pointer() is not None
    return _framework_of(sys.modules["torch"].Tensor if uses_torch else object, gpu)
