"""Launches of the grouped GEMM: see gemm_shape.cuh."""

from functools import cache
from typing import NamedTuple

from .builds import element_constants
from .kernels import Kernel, Launch
from .sizes import VECTOR_BYTES, ceil_div
from .structs import Address, Argument, TensorMap

STEP_BYTES = 128
PANEL_ROWS = 128
_LOADER_THREADS = 128
_BOX_ROWS = 64
_MOST_STAGES = 12
# The shared memory that a block may have, by architecture. All others have the least.
_SHARED_BYTES, _LEAST_SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}, 99 << 10


class Hardware(NamedTuple):
    """What a GEMM may use."""

    sms: int
    shared_bytes: int
    has_wgmma: bool

    @classmethod
    def of(cls, architecture: int, sms: int) -> "Hardware":
        return cls(sms, _SHARED_BYTES.get(architecture, _LEAST_SHARED_BYTES), architecture == 90)


class Gemm(NamedTuple):
    """What a GEMM's kernel is compiled for."""

    dtype: str  # Of whatever is not FP8.
    inputs: int
    outputs: int
    is_fp8: bool = False
    is_gated: bool = False
    has_bias: bool = False
    clamps: bool = False
    gathers: bool = False
    follows_gemm: bool = False  # One on the same groups, with nothing between that writes those.
    slices: int = 0  # If not 0, the result is so many partial sums, in float32.
    tile_rows: int = 128
    tile_weights: int = 256
    has_tall_groups: bool = False  # Several tiles are likely to have the same weights.

    @property
    def row_bytes(self) -> int:
        return self.inputs * (1 if self.is_fp8 else 2)

    @property
    def weight_rows(self) -> int:
        return self.outputs * (1 + self.is_gated)


class Groups(NamedTuple):
    """Which rows belong to which expert: see groups.cuh."""

    counts: Address
    offsets: Address
    num_experts: int
    capacity: int

    @classmethod
    def dense(cls, rows: int) -> "Groups":
        return cls(0, 0, 1, rows)


class Activations(NamedTuple):
    """A GEMM's rows: see GemmInputs."""

    x: Address
    x_rows: int
    x_stride: int
    x_scales: Address = 0
    x_scale_stride: int = 0
    scales_are_packed: bool = False
    gather: Address = 0


class Matrices(NamedTuple):
    """The weights of one GEMM, stacked by expert."""

    weights: Argument
    scales: Address = 0
    bias: Address = 0


@cache
def gemm_kernel(gemm: Gemm, shared_bytes: int, has_wgmma: bool) -> Kernel:
    # Without wgmma a block cannot move registers between its warps, and so has room for fewer.
    rows = gemm.tile_rows if has_wgmma else 64
    label_and_barriers = VECTOR_BYTES * (rows if gemm.is_fp8 else 1) + 64
    stage_bytes = (rows + gemm.tile_weights) * STEP_BYTES + label_and_barriers
    stages = min((shared_bytes - VECTOR_BYTES) // stage_bytes, _MOST_STAGES)
    is_paired = has_wgmma and gemm.has_tall_groups and gemm.row_bytes > stages * STEP_BYTES
    constants = {
        "kThreads": _LOADER_THREADS + 2 * rows,
        "kInputs": gemm.inputs,
        "kOutputs": gemm.outputs,
        "kGated": gemm.is_gated,
        "kIsFp8": gemm.is_fp8,
        "kHasBias": gemm.has_bias,
        "kClamps": gemm.clamps,
        "kFollowsGemm": gemm.follows_gemm,
        "kKeepsFloats": gemm.slices > 0,
        "kSlices": max(gemm.slices, 1),
        "kClusterBlocks": 1 + is_paired,
        "kUsesWgmma": has_wgmma,
        "kTmaLoadsX": has_wgmma and not gemm.gathers,
        "kBoxRows": _BOX_ROWS,
        "kTileRows": rows,
        "kTileWeights": gemm.tile_weights,
        "kStages": stages,
        "kSharedBytes": stages * stage_bytes + VECTOR_BYTES,
    }
    return Kernel("grouped_gemm", constants | element_constants(gemm.dtype))


def launch_gemm(
    gemm: Gemm,
    hardware: Hardware,
    groups: Groups,
    rows: Activations,
    matrices: Matrices,
    out: Address,
    out_scales: Address = 0,
    limit: float = 0.0,
    counter: Address = 0,
) -> Launch:
    """With a `counter` that holds 0, blocks claim their tiles."""
    gemm = gemm._replace(gathers=bool(rows.gather))
    kernel = gemm_kernel(gemm, hardware.shared_bytes, hardware.has_wgmma)
    row_tiles = ceil_div(groups.capacity, kernel.constants["kTileRows"]) + groups.num_experts - 1
    most_tiles = row_tiles * ceil_div(gemm.weight_rows, gemm.tile_weights) * max(gemm.slices, 1)
    maps: dict[str, TensorMap | tuple[()]] = {"weights": (), "x": ()}
    if hardware.has_wgmma:
        shape = groups.num_experts * gemm.weight_rows, gemm.row_bytes, gemm.row_bytes
        panel_rows = min(gemm.tile_weights, PANEL_ROWS)
        maps["weights"] = TensorMap(matrices.weights, *shape, panel_rows, STEP_BYTES)
    if kernel.constants["kTmaLoadsX"] and isinstance(rows.x, Argument):
        shape = rows.x_rows, gemm.row_bytes, rows.x_stride
        maps["x"] = TensorMap(rows.x, *shape, _BOX_ROWS, STEP_BYTES)
    inputs = rows._asdict() | {"weights": matrices.weights, "weight_scales": matrices.scales}
    return kernel.launch(
        max(1, min(hardware.sms, most_tiles) // kernel.cluster_blocks) * kernel.cluster_blocks,
        maps=maps,
        counter=counter,
        groups=groups._asdict(),
        inputs=inputs,
        outputs={"bias": matrices.bias, "rows": out, "scales": out_scales, "limit": limit},
    )
