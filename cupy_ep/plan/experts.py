"""The plan of the grouped SwiGLU feed-forward."""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from .builds import element_constants
from .checks import Shaped, check_array
from .formats import ArraySpec
from .kernels import Kernel, Launch
from .plans import Description, Operands, Operation, Plan
from .sizes import FP8, SCALE_CHANNELS, VECTOR_BYTES, ceil_div
from .structs import Address

# Four stages take 96 KiB: two blocks fit on an H100's SM, and one on any GPU from sm_80 on.
_TILE_ROWS, _TILE_WEIGHTS, _STEP_VECTORS, _STAGES = 64, 128, 8, 4
_MATMUL_BLOCKS_PER_SM = 2
_DEQUANTIZE_BLOCKS_PER_SM = 8


class ExpertShape(NamedTuple):
    num_experts: int
    hidden: int
    intermediate: int
    dtype: str

    @classmethod
    def of(cls, gate_up: Shaped, down: Shaped, num_experts: int, hidden: int) -> "ExpertShape":
        check_array("down", down, (num_experts, hidden, None), ("bfloat16", "float16"))
        intermediate = down.shape[2]
        if not (intermediate and hidden) or intermediate % 8 or hidden % 8:
            raise ValueError(
                f"down's last two extents must be positive multiples of 8, got {list(down.shape)}"
            )
        check_array("gate_up", gate_up, (num_experts, 2 * intermediate, hidden), (down.dtype,))
        return cls(num_experts, hidden, intermediate, down.dtype)


class Groups(NamedTuple):
    counts: Address
    offsets: Address
    num_experts: int
    capacity: int


@cache
def matmul_kernel(dtype: str, inputs: int, outputs: int, gated: bool) -> Kernel:
    constants = {
        "kThreads": _TILE_WEIGHTS,
        "kBlocksPerSm": _MATMUL_BLOCKS_PER_SM,
        "kInputs": inputs,
        "kOutputs": outputs,
        "kGated": gated,
        "kTileRows": _TILE_ROWS,
        "kTileWeights": _TILE_WEIGHTS,
        "kStepVectors": _STEP_VECTORS,
        "kStages": _STAGES,
        "kSharedBytes": _STAGES * (_TILE_ROWS + _TILE_WEIGHTS) * _STEP_VECTORS * VECTOR_BYTES,
    }
    return Kernel("expert_matmul", constants | element_constants(dtype))


@cache
def dequantize_kernel(dtype: str, hidden: int) -> Kernel:
    constants = {"kThreads": 256, "kHidden": hidden}
    return Kernel("expert_dequantize", constants | element_constants(dtype))


def plan_swiglu(given: Mapping[str, Description], sms: int) -> Plan:
    operands = Operands(given)
    x, scales = operands.required("got.x"), given.get("got.scales")
    for name in ("got.counts", "gate_up", "down"):
        operands.required(name)
    counts = operands.input("got.counts", (None,), ("int32",))
    (num_experts,) = given["got.counts"].shape
    offsets = operands.input("got.offsets", (num_experts + 1,), ("int32",))
    *rows, hidden = x.shape
    shape = ExpertShape.of(given["gate_up"], given["down"], num_experts, hidden)
    groups = Groups(counts, offsets, num_experts, math.prod(rows))
    inputs = operands.input("got.x", x.shape, (FP8, "uint8") if scales else (shape.dtype,))

    y = operands.output("out", ArraySpec(x.shape, shape.dtype))
    gated = operands.output(
        "scratch", ArraySpec((groups.capacity, shape.intermediate), shape.dtype)
    )
    launches = []
    if scales:
        packed = scales.dtype == "int32"
        width = ceil_div(hidden, SCALE_CHANNELS * (4 if packed else 1))
        factors = operands.input("got.scales", (*rows, width), ("float32", "int32"))
        # `y` has room for the rows, and is not written again until they have been read.
        launches.append(_dequantize(shape, groups, sms, inputs, factors, packed, y))
        inputs = y
    launches.append(_matmul(shape, groups, sms, inputs, operands.input("gate_up"), gated, True))
    launches.append(_matmul(shape, groups, sms, gated, operands.input("down"), y, False))
    return Plan(operands, [launches])


def _dequantize(
    shape: ExpertShape,
    groups: Groups,
    sms: int,
    x: Address,
    scales: Address,
    packed: bool,
    out: Address,
) -> Launch:
    return dequantize_kernel(shape.dtype, shape.hidden).launch(
        sms * _DEQUANTIZE_BLOCKS_PER_SM,
        groups=groups._asdict(),
        x=x,
        scales=scales,
        out=out,
        scales_are_packed=packed,
    )


def _matmul(
    shape: ExpertShape,
    groups: Groups,
    sms: int,
    x: Address,
    weights: Address,
    out: Address,
    gated: bool,
) -> Launch:
    """Gated: from hidden to intermediate channels. Otherwise back."""
    sizes = (shape.hidden, shape.intermediate) if gated else (shape.intermediate, shape.hidden)
    return matmul_kernel(shape.dtype, *sizes, gated).launch(
        sms * _MATMUL_BLOCKS_PER_SM, groups=groups._asdict(), x=x, weights=weights, out=out
    )


SWIGLU = Operation(
    plan_swiglu,
    ("got.x", "got.scales", "got.counts", "got.offsets", "gate_up", "down", "out", "scratch"),
)
