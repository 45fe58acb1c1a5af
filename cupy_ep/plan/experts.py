"""The launches of the grouped SwiGLU feed-forward."""

from functools import cache
from typing import NamedTuple

from .checks import Shaped, check_array
from .constants import element_constants
from .kernels import Kernel, Launch
from .sizes import SCALE_CHANNELS, VECTOR_BYTES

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
    counts: int
    offsets: int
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
    constants = {"kThreads": 256, "kHidden": hidden, "kScaleChannels": SCALE_CHANNELS}
    return Kernel("expert_dequantize", constants | element_constants(dtype))


def dequantize(
    shape: ExpertShape, groups: Groups, sms: int, x: int, scales: int, packed: bool, out: int
) -> Launch:
    return dequantize_kernel(shape.dtype, shape.hidden).launch(
        sms * _DEQUANTIZE_BLOCKS_PER_SM,
        groups=groups._asdict(),
        x=x,
        scales=scales,
        out=out,
        scales_are_packed=packed,
    )


def matmul(
    shape: ExpertShape, groups: Groups, sms: int, x: int, weights: int, out: int, gated: bool
) -> Launch:
    """Gated: from hidden to intermediate channels. Otherwise back."""
    sizes = (shape.hidden, shape.intermediate) if gated else (shape.intermediate, shape.hidden)
    return matmul_kernel(shape.dtype, *sizes, gated).launch(
        sms * _MATMUL_BLOCKS_PER_SM, groups=groups._asdict(), x=x, weights=weights, out=out
    )
