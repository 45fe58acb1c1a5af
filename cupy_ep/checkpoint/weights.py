"""From tensors as they are stored to the arrays of an `Experts`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..errors import Error
from ..plan.sizes import FP8, SCALE_CHANNELS, VECTOR_BYTES, ceil_div
from .families import Matrices
from .files import Tensors

OUR_BLOCK = SCALE_CHANNELS, SCALE_CHANNELS
_MX_CHANNELS = 32
# Each byte's two values, the low half first.
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)


class _Matrix(NamedTuple):
    """One expert's, with a row for each output. FP8 has a scale for each `block`."""

    name: str
    values: Any
    scales: Any = None
    block: tuple[int, ...] = ()

    def widened(self, dtype: str) -> Any:
        if self.scales is None:
            return rounded(self.name, self.values, dtype)
        rows, columns = (
            np.arange(n) // step for n, step in zip(self.values.shape, self.block, strict=True)
        )
        return rounded(
            self.name, self.values.astype(np.float32) * self.scales[rows][:, columns], dtype
        )


def rounded(name: str, values: Any, dtype: str) -> Any:
    if values.dtype == dtype:
        return values
    if values.dtype.itemsize == 1:
        raise Error(f"{name} is {values.dtype}, but has no scales that cupy_ep knows")
    try:
        with np.errstate(over="raise"):
            return values.astype(np.float32, copy=False).astype(dtype)
    except FloatingPointError:
        raise Error(f"{name} has values that are too large for {dtype}") from None


def _factors(scales: Any) -> Any:
    """A plain byte is the exponent of a power of two."""
    scales = np.asarray(scales)
    return (scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales).astype(
        "f"
    )


class FeedForwardReader(NamedTuple):
    """Reads one expert at a time.

    Attributes:
        stacked: The experts in a tensor, or None if it is one expert's.
        block: The rows and columns that share an FP8 scale, by config.json.
    """

    tensors: Tensors
    names: Matrices
    stacked: int | None
    hidden: int
    intermediate: int
    block: tuple[int, ...]
    is_gpt_oss: bool

    def read(self, experts: Iterable[int], count: int, dtype: str) -> dict[str, Any]:
        stacks: dict[str, Any] = {}
        for index, expert in enumerate(experts):
            arrays = self._arrays_of(expert, dtype)
            stacks = stacks or {k: np.empty((count, *v.shape), v.dtype) for k, v in arrays.items()}
            if arrays.keys() != stacks.keys():
                name = self.tensors.prefix + self.names.down.format(expert)
                raise Error(f"a layer's experts must all be FP8 or none, but {name} differs")
            for name, array in arrays.items():
                stacks[name][index] = array
        return stacks

    def _arrays_of(self, expert: int, dtype: str) -> dict[str, Any]:
        rows = 2 * self.intermediate // len(self.names.gate_up)
        parts = [self._matrix(name, expert, rows, self.hidden) for name in self.names.gate_up]
        down = self._matrix(self.names.down, expert, self.hidden, self.intermediate)
        if self._stays_fp8([*parts, down]):
            return {
                "gate_up": np.concatenate([part.values for part in parts]),
                "gate_up_scales": np.concatenate([part.scales for part in parts]),
                "down": down.values,
                "down_scales": down.scales,
            }
        gate_up = np.concatenate([part.widened(dtype) for part in parts])
        arrays = {"gate_up": gate_up, "down": down.widened(dtype)}
        if self.is_gpt_oss:
            for key, name in (("gate_up", self.names.gate_up[0]), ("down", self.names.down)):
                bias = self._read(f"{name}_bias", expert, arrays[key].shape[:1])
                arrays[f"{key}_bias"] = rounded(f"{self.tensors.prefix}{name}_bias", bias, dtype)
            for key in ("gate_up", "gate_up_bias"):
                arrays[key] = np.concatenate([arrays[key][0::2], arrays[key][1::2]])
        return arrays

    def _stays_fp8(self, matrices: list[_Matrix]) -> bool:
        """Whether the GEMMs take these as they are. Any other scaling is widened."""
        # Joined, a gate and an up matrix must not share a block.
        multiple = SCALE_CHANNELS if len(self.names.gate_up) > 1 else VECTOR_BYTES
        fits = self.intermediate % multiple == 0 and self.hidden % VECTOR_BYTES == 0
        return fits and not self.is_gpt_oss and all(one.block == OUR_BLOCK for one in matrices)

    def _read(self, name: str, expert: int, shape: tuple[int, ...]) -> Any:
        if self.stacked is None:
            return self.tensors.read(name, shape)
        return self.tensors.read(name, (self.stacked, *shape), expert)

    def _matrix(self, name: str, expert: int, rows: int, columns: int) -> _Matrix:
        name = name.format(expert)
        label = self.tensors.prefix + name
        if f"{name}_blocks" in self.tensors:
            return _Matrix(label, self._mxfp4(name, expert, rows, columns))
        if self.is_gpt_oss:
            return _Matrix(label, self._read(name, expert, (columns, rows)).T)
        values = self._read(name, expert, (rows, columns))
        if values.dtype != FP8:
            return _Matrix(label, values)

        # DeepSeek's name, and that of compressed-tensors. Both are factors.
        scales = f"{name}_scale" if f"{name}_scale" in self.tensors else f"{name}_scale_inv"
        shape = self.tensors.shape_of(scales)[self.stacked is not None :]
        in_blocks = ceil_div(rows, self.block[0]), ceil_div(columns, self.block[1])
        whole = dict.fromkeys([(), (1,), (1, 1)], (rows, columns))
        by_row = dict.fromkeys([(rows,), (rows, 1)], (1, columns))
        blocks = whole | by_row | {in_blocks: self.block}
        shape = shape if shape in blocks else in_blocks
        factors = _factors(self._read(scales, expert, shape)).reshape(shape[0] if shape else 1, -1)
        return _Matrix(label, values, factors, blocks[shape])

    def _mxfp4(self, name: str, expert: int, rows: int, columns: int) -> Any:
        shape = rows, columns // _MX_CHANNELS
        pairs = self._read(f"{name}_blocks", expert, (*shape, _MX_CHANNELS // 2))
        scales = self._read(f"{name}_scales", expert, shape)
        if pairs.itemsize != 1 or scales.itemsize != 1:
            raise Error(f"{self.tensors.prefix}{name}_blocks and its scales must be bytes")
        factors = _factors(scales)
        return (_E2M1_PAIRS[pairs.view(np.uint8)] * factors[:, :, None, None]).reshape(rows, -1)
