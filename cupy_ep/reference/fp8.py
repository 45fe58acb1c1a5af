"""The FP8 cast, and its inverse."""

from typing import Any

import ml_dtypes
import numpy as np

from ..compilers import untraced
from ..plan.checks import check_choice
from ..plan.formats import SCALE_FORMATS
from ..plan.sizes import SCALE_CHANNELS, round_up

Array = np.ndarray[Any, Any]
_LARGEST_E4M3 = np.float32(448)


@untraced
def quantize(x: Array, scale_format: str = "float32") -> tuple[Array, Array]:
    """[..., hidden] values as float8_e4m3fn, and a scale for every 128 channels."""
    check_choice("scale_format", scale_format, SCALE_FORMATS)
    values = x.astype(np.float32)
    starts = np.arange(0, x.shape[-1], SCALE_CHANNELS)
    largest = np.fmax.reduceat(np.abs(values), starts, axis=-1)
    scales = np.fmax(largest, np.float32(1e-4)) / _LARGEST_E4M3
    if scale_format != "float32":
        scales = ((scales.view(np.uint32) + 0x7FFFFF) >> 23 << 23).view(np.float32)
    with np.errstate(invalid="ignore"):
        scaled = values / _per_channel(scales, x.shape[-1])
    # A NaN loses its sign, as it does on the GPU.
    fp8 = np.where(np.isnan(scaled), np.float32("nan"), scaled).astype(ml_dtypes.float8_e4m3fn)
    if scale_format == "ue8m0":
        exponents = np.zeros((*x.shape[:-1], round_up(len(starts), 4)), np.uint8)
        exponents[..., : len(starts)] = scales.view(np.uint32) >> 23
        scales = exponents.view(np.int32)
    return fp8, scales


@untraced
def dequantize(x: Array, scales: Array) -> Array:
    """The float32 values of FP8 rows, which may come as uint8. int32 scales are packed UE8M0."""
    if scales.dtype == np.int32:
        exponents = np.ascontiguousarray(scales).view(np.uint8)
        scales = (exponents.astype(np.uint32) << 23).view(np.float32)
    return x.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * _per_channel(scales, x.shape[-1])


def _per_channel(scales: Array, hidden: int) -> Array:
    return np.repeat(scales, SCALE_CHANNELS, axis=-1)[..., :hidden]
