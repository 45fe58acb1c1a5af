"""The casts to the narrow formats, and their inverse."""

from typing import Any

import ml_dtypes
import numpy as np

from ..compilers import untraced
from ..plan.checks import check_choice, check_scale
from ..plan.formats import MXFP8_CHANNELS, NVFP4_CHANNELS, SCALE_FORMATS
from ..plan.sizes import SCALE_CHANNELS, ceil_div, round_up

Array = np.ndarray[Any, Any]
_E4M3, _E2M1, _E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
_LARGEST_E4M3, _LARGEST_E2M1, _NAN = np.float32(448), np.float32(6), np.float32(np.nan)
_quietly = np.errstate(all="ignore")


@untraced
@_quietly
def quantize(x: Array, scale_format: str = "float32") -> tuple[Array, Array]:
    """[..., hidden] values as float8_e4m3fn, and a scale for every 128 channels."""
    check_choice("scale_format", scale_format, SCALE_FORMATS)
    values = x.astype(np.float32)
    scales = np.fmax(_largest(values, SCALE_CHANNELS), np.float32(1e-4)) / _LARGEST_E4M3
    if scale_format != "float32":
        scales = ((scales.view(np.uint32) + 0x7FFFFF) >> 23 << 23).view(np.float32)
    fp8 = _as_e4m3(values / _per_channel(scales, SCALE_CHANNELS, values))
    if scale_format == "ue8m0":
        exponents = np.zeros((*x.shape[:-1], round_up(scales.shape[-1], 4)), np.uint8)
        exponents[..., : scales.shape[-1]] = scales.view(np.uint32) >> 23
        scales = exponents.view(np.int32)
    return fp8, scales


@untraced
def quantize_mxfp8(x: Array) -> tuple[Array, Array]:
    """[..., hidden] values as float8_e4m3fn, and as uint8 an E8M0 scale for every 32 channels."""
    return _microscaled(x, MXFP8_CHANNELS)


@untraced
@_quietly
def quantize_nvfp4(x: Array, global_scale: float = 1.0) -> tuple[Array, Array]:
    """[..., hidden] values times `global_scale` as e2m1, two to a uint8 with the first in the low
    bits, and a float8_e4m3fn scale for every 16 channels."""
    values, factor = x.astype(np.float32), np.float32(check_scale("global_scale", global_scale))
    largest = _largest(np.where(np.isnan(values), np.inf, values), NVFP4_CHANNELS)
    wanted = np.minimum(largest * (1 / _LARGEST_E2M1) * factor, _LARGEST_E4M3)
    scales = _as_e4m3(np.where(np.isinf(largest), _NAN, wanted))
    factors = np.minimum(factor / scales.astype(np.float32), np.finfo(np.float32).max)
    factors = _per_channel(np.where(scales.astype(np.float32) > 0, factors, 0), NVFP4_CHANNELS, x)
    scaled = np.where(factors > 0, np.clip(values * factors, -_LARGEST_E2M1, _LARGEST_E2M1), 0)
    codes = scaled.astype(_E2M1).view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


@untraced
@_quietly
def dequantize(x: Array, scales: Array, global_scale: float = 1.0) -> Array:
    """The float32 values of rows, which may come as uint8. The scales' dtype tells the format:
    uint8 is MXFP8, float8_e4m3fn is NVFP4, and int32 is FP8 with packed UE8M0."""
    values, channels = x.view(_E4M3), SCALE_CHANNELS
    if scales.dtype == _E4M3:
        codes = np.stack([x.view(np.uint8) & 15, x.view(np.uint8) >> 4], axis=-1)
        values, channels = codes.reshape(*x.shape[:-1], 2 * x.shape[-1]).view(_E2M1), NVFP4_CHANNELS
    elif scales.dtype == np.uint8:
        scales, channels = scales.view(_E8M0), MXFP8_CHANNELS
        if scales.shape[-1] != ceil_div(x.shape[-1], channels):
            raise ValueError("uint8 scales must be MXFP8's: view those of NVFP4 as float8_e4m3fn")
    elif scales.dtype == np.int32:
        exponents = np.ascontiguousarray(scales).view(np.uint8)
        scales = (exponents.astype(np.uint32) << 23).view(np.float32)
    factors = _per_channel(scales.astype(np.float32), channels, values)
    return values.astype(np.float32) * factors / np.float32(global_scale)


@_quietly
def as_fp8_reply(rows: Array) -> Array:
    """The float32 values that arrive if a combine sends these rows in FP8."""
    codes, scales = _microscaled(rows, SCALE_CHANNELS)
    factors = scales.view(_E8M0).astype(np.float32)
    return codes.astype(np.float32) * _per_channel(factors, SCALE_CHANNELS, rows)


@_quietly
def _microscaled(x: Array, channels: int) -> tuple[Array, Array]:
    """A scale is the least power of two with which no value exceeds 448."""
    values = x.astype(np.float32)
    largest = _largest(values, channels).astype(np.float64)
    exponents = np.fmax(np.ceil(np.log2(largest / _LARGEST_E4M3)), -127)
    scaled = values * _per_channel(np.exp2(-exponents).astype(np.float32), channels, values)
    return _as_e4m3(scaled), np.minimum(exponents + 127, 255).astype(np.uint8)


def _largest(values: Array, channels: int) -> Array:
    """Of each block's magnitudes, with NaN left out."""
    magnitudes = np.where(np.isnan(values), 0, np.abs(values))  # fmax may keep a signalling one.
    return np.maximum.reduceat(magnitudes, np.arange(0, values.shape[-1], channels), axis=-1)


def _as_e4m3(values: Array) -> Array:
    # A NaN loses its sign, as it does on the GPU.
    return np.where(np.isnan(values), _NAN, values).astype(_E4M3)


def _per_channel(scales: Array, channels: int, like: Array) -> Array:
    return np.repeat(scales, channels, axis=-1)[..., : like.shape[-1]]
