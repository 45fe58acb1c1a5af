"""The plan of the grouped SwiGLU feed-forward."""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from .builds import CLEAR_COUNTS, element_constants
from .checks import check_array
from .formats import ArraySpec
from .gemm import Activations, Gemm, Groups, Hardware, Matrices, launch_gemm
from .kernels import Kernel, Launch
from .plans import Description, Operands, Operation, Plan
from .sizes import CACHE_LINE_BYTES, FP8, SCALE_CHANNELS, VECTOR_BYTES, ceil_div, round_up
from .structs import Address, Argument

HALF_DTYPES = ("bfloat16", "float16")
EXPERT_ARRAYS = ("gate_up", "down", "gate_up_scales", "down_scales", "gate_up_bias", "down_bias")
_CAST_BLOCKS_PER_SM = 8
# With more rows, claiming the tiles gains more than the launch that clears its counters costs.
CLAIM_ABOVE_ROWS = 8192
# With more rows for each expert, pairs of blocks have weights to share.
PAIR_ABOVE_ROWS = 128


class FeedForward(NamedTuple):
    """Some experts' checked weights, and the two GEMMs on them."""

    first: Gemm
    second: Gemm
    gate_up: Matrices
    down: Matrices
    limit: float

    @classmethod
    def of(
        cls,
        operands: Operands,
        prefix: str,
        hidden: int,
        dtype: str,
        limit: float | None,
        count: int,
        first_used: int = 0,
    ) -> "FeedForward":
        """The arrays' names have that `prefix`. Each holds `count` experts, of which this rank's
        begin at `first_used`."""
        down = operands.required(f"{prefix}down")
        operands.required(f"{prefix}gate_up")
        is_fp8 = down.dtype == FP8 or f"{prefix}down_scales" in operands.given
        dtypes = (FP8, "uint8") if is_fp8 else (dtype,)
        check_array(f"{prefix}down", down, (count, hidden, None), dtypes)
        intermediate, multiple = down.shape[2], VECTOR_BYTES // down.item_bytes
        if not (intermediate and hidden) or intermediate % multiple or hidden % multiple:
            raise ValueError(
                f"{prefix}down's last two extents must be positive multiples of {multiple}, "
                f"got {list(down.shape)}"
            )

        def stack(name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> Address:
            address = operands.input(name, (count, *shape), dtypes)
            return address and address + first_used * (operands.given[name].nbytes // max(count, 1))

        def matrices(name: str, rows: int, columns: int) -> Matrices:
            weights = stack(name, (rows, columns), dtypes)
            assert isinstance(weights, Argument)
            if is_fp8 != (f"{name}_scales" in operands.given):
                raise TypeError(
                    f"{name}_scales must be given with FP8 weights, and only with those"
                )
            blocks = ceil_div(rows, SCALE_CHANNELS), ceil_div(columns, SCALE_CHANNELS)
            scales = stack(f"{name}_scales", blocks, ("float32",))
            return Matrices(weights, scales, stack(f"{name}_bias", (rows,), (dtype,)))

        first = matrices(f"{prefix}gate_up", 2 * intermediate, hidden)
        second = matrices(f"{prefix}down", hidden, intermediate)
        return cls(
            Gemm(
                dtype,
                hidden,
                intermediate,
                is_fp8,
                is_gated=True,
                has_bias=bool(first.bias),
                clamps=limit is not None,
            ),
            Gemm(
                dtype, intermediate, hidden, is_fp8, has_bias=bool(second.bias), follows_gemm=True
            ),
            first,
            second,
            limit or 0.0,
        )

    @property
    def is_fp8(self) -> bool:
        return self.first.is_fp8

    def scratch_bytes(self, capacity: int) -> int:
        """For the GEMMs' two counters, and what passes from the first to the second."""
        row_bytes = self.second.row_bytes + 4 * self._scales_a_row
        return CACHE_LINE_BYTES + round_up(capacity * row_bytes, VECTOR_BYTES)

    def launches(
        self,
        hardware: Hardware,
        groups: Groups,
        rows: Activations,
        scratch: Address,
        y: Address,
        likely_rows: int,
    ) -> list[Launch]:
        """The last is the second GEMM, which alone writes `y` and does not read the `rows`."""
        row_bytes, gated = self.second.row_bytes, scratch + CACHE_LINE_BYTES
        scales = gated + groups.capacity * row_bytes
        between = Activations(gated, groups.capacity, row_bytes, scales, self._scales_a_row)
        claims = likely_rows > CLAIM_ABOVE_ROWS
        first, second = (scratch, scratch + 4) if claims else (0, 0)
        is_tall = likely_rows > PAIR_ABOVE_ROWS * groups.num_experts
        up, down = (one._replace(has_tall_groups=is_tall) for one in (self.first, self.second))
        return [
            *[CLEAR_COUNTS.launch(1, counts=scratch, size=2)] * claims,
            launch_gemm(up, hardware, groups, rows, self.gate_up, gated, scales, self.limit, first),
            launch_gemm(down, hardware, groups, between, self.down, y, counter=second),
        ]

    def cast_rows(
        self, hardware: Hardware, groups: Groups, rows: Activations, room: Address
    ) -> tuple[list[Launch], Activations]:
        """The rows in the weights' format. A cast goes to `room`, which is shaped like y."""
        dtype, hidden = self.first.dtype, self.first.inputs
        if self.is_fp8 == bool(rows.x_scales):
            return [], rows
        blocks = max(1, min(groups.capacity, hardware.sms * _CAST_BLOCKS_PER_SM))
        params = {"groups": groups._asdict(), "x": rows.x, "out": room}
        cast = Activations(room, groups.capacity, 2 * hidden)
        if self.is_fp8:
            cast = cast._replace(x_scales=room + hidden, x_scale_stride=hidden // 2)
        else:
            params |= {"scales": rows.x_scales, "scales_are_packed": rows.scales_are_packed}
        return [cast_kernel(dtype, hidden, self.is_fp8).launch(blocks, **params)], cast

    @property
    def _scales_a_row(self) -> int:
        return self.is_fp8 * ceil_div(self.second.inputs, SCALE_CHANNELS)


@cache
def cast_kernel(dtype: str, hidden: int, to_fp8: bool) -> Kernel:
    constants = {"kThreads": 256, "kHidden": hidden}
    name = "expert_quantize" if to_fp8 else "expert_dequantize"
    return Kernel(name, constants | element_constants(dtype))


def plan_swiglu(
    given: Mapping[str, Description], hardware: Hardware, buffers_dtype: str, limit: float | None
) -> Plan:
    operands = Operands(given)
    x, scales = operands.required("got.x"), given.get("got.scales")
    if scales and scales.item_bytes == 1:
        raise TypeError("got must come from quantize='fp8' or none: no GEMM takes MXFP8 or NVFP4")
    operands.required("got.counts")
    counts = operands.input("got.counts", (None,), ("int32",))
    (num_experts,) = given["got.counts"].shape
    offsets = operands.input("got.offsets", (num_experts + 1,), ("int32",))
    *shape, hidden = x.shape
    groups = Groups(counts, offsets, num_experts, math.prod(shape))

    # The result has the first 16-bit dtype among these, since FP8 does not tell.
    candidates = [given[name].dtype for name in ("down", "got.x", "out") if name in given]
    dtype = next((one for one in (*candidates, buffers_dtype) if one in HALF_DTYPES), "bfloat16")
    check_array("down", operands.required("down"), (None,) * 3, (*HALF_DTYPES, FP8, "uint8"))
    experts = FeedForward.of(operands, "", hidden, dtype, limit, num_experts)
    inputs = operands.input("got.x", x.shape, (FP8, "uint8") if scales else (dtype,))
    rows = Activations(inputs, groups.capacity, hidden * x.item_bytes)
    if scales:
        packed = scales.dtype == "int32"
        width = ceil_div(hidden, SCALE_CHANNELS * (4 if packed else 1))
        factors = operands.input("got.scales", (*shape, width), ("float32", "int32"))
        rows = rows._replace(x_scales=factors, x_scale_stride=width, scales_are_packed=packed)

    y = operands.output("out", ArraySpec(x.shape, dtype))
    scratch = operands.output(
        "scratch", ArraySpec((experts.scratch_bytes(groups.capacity),), "uint8")
    )
    # Cast rows can lie in `y`, which only the second GEMM writes.
    casts, rows = experts.cast_rows(hardware, groups, rows, y)
    launches = casts + experts.launches(hardware, groups, rows, scratch, y, groups.capacity)
    return Plan(operands, [launches] if groups.capacity and num_experts else [])


SWIGLU = Operation(
    plan_swiglu,
    ("got.x", "got.scales", "got.counts", "got.offsets", *EXPERT_ARRAYS, "scratch", "out"),
)
