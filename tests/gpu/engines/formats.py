"""Casts to and from the formats of a dispatch, in place of the engines' kernels."""

import torch

FP8 = torch.float8_e4m3fn
FP8_BLOCK, LARGEST_FP8 = 128, 448
UE8M0_BIAS = 127
# With a multiple of 6, the scale of a block of powers of two is a power of two.
NVFP4_GLOBAL_SCALE = torch.tensor(12.0).cuda()
E2M1_VALUES = torch.tensor([s * v for s in (1, -1) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]).cuda()
# Those of the rows and of the scales.
WIRE_DTYPES = {
    "bf16": (torch.bfloat16, None),
    "fp8": (FP8, torch.float32),
    "ue8m0": (FP8, torch.int32),
    "nvfp4": (torch.uint8, torch.uint8),
}


def to_fp8(x, column_major=False, ue8m0=False):
    blocks = x.float().unflatten(-1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / LARGEST_FP8
    if ue8m0:
        exponents = scales.log2().ceil()
        scales = exponents.exp2()
    rows = (blocks / scales[..., None]).flatten(-2).to(FP8)
    if ue8m0:
        scales = (exponents + UE8M0_BIAS).to(torch.uint8).view(torch.int32)
    return rows, as_columns_for_tma(scales) if column_major else scales


def as_columns_for_tma(scales):
    """Each column starts at a multiple of 16 bytes."""
    tokens, columns = scales.shape
    return scales.new_empty(columns, tokens + -tokens % 4).T[:tokens].copy_(scales)


def from_fp8(rows, scales):
    if scales.dtype == torch.int32:
        packed = scales.clone(memory_format=torch.contiguous_format)
        scales = (packed.view(torch.uint8).float() - UE8M0_BIAS).exp2()
    return (rows.float().unflatten(-1, (-1, FP8_BLOCK)) * scales[..., None]).flatten(-2)


def from_nvfp4(rows, scales):
    """`rows` is [experts, slots, hidden / 2], and `scales` is in tiles of 128 slots by 4 blocks."""
    experts, slots, _ = rows.shape
    codes = torch.stack([rows & 15, rows >> 4], -1).reshape(experts, slots, -1, 16)
    blocks = E2M1_VALUES[codes.long()]
    scales = scales.permute(5, 2, 1, 0, 4, 3).reshape(experts, -1, blocks.shape[2])[:, :slots]
    return (blocks * scales.view(FP8).float()[..., None]).flatten(-2) / NVFP4_GLOBAL_SCALE


def decode(rows, scales, wire):
    """The values of rows that must have come as `wire`. bfloat16 rounds off a scale's error."""
    dtypes = rows.dtype, None if scales is None else scales.dtype
    assert dtypes == WIRE_DTYPES[wire], f"{wire} came as {dtypes}"
    if wire == "bf16":
        return rows
    return (from_nvfp4 if wire == "nvfp4" else from_fp8)(rows, scales).bfloat16()
