"""The experts of a MoE layer, in a form that a CUDA graph can hold.

CuPy refuses cuBLAS during capture, and a loop over experts would need their counts on the host.
"""

import math
from typing import Any

from .plan import experts as _plan
from .plan.checks import check_array
from .plan.formats import ArraySpec
from .plan.sizes import FP8, SCALE_CHANNELS, ceil_div
from .results import Dispatched
from .runtime.arrays import View, new_array
from .runtime.devices import current_gpu
from .runtime.ranges import annotated
from .runtime.submission import Submission

__all__ = ["swiglu"]


@annotated
def swiglu(got: Dispatched, gate_up: Any, down: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Each row through its expert: `(silu(x @ gate.T) * (x @ up.T)) @ down.T`.

    Sums are in float32. FP8 rows and the intermediate values are rounded to the weights' dtype.

    Args:
        got: A dispatch's result in the expert or batched layout, in the weights' dtype or FP8.
        gate_up: [local experts, 2 * intermediate, hidden], bfloat16 or float16, gate rows first.
        down: [local experts, hidden, intermediate]; intermediate is a multiple of 8.
        out: An array to write into.
        stream: By default the current stream of the framework that owns `gate_up`.

    Returns:
        The `y` for `combine`. Rows that hold no token are left unwritten.
    """
    if not isinstance(got, Dispatched):
        raise TypeError(f"got must be a Dispatched, got {type(got).__name__}")
    if got.offsets is None:
        raise ValueError("got must be in the expert or batched layout, got the rank layout")

    with Submission(current_gpu(), stream, gate_up) as work:
        fields = ("x", "counts", "offsets") + ("scales",) * (got.scales is not None)
        inputs = {
            f"got.{field}": work.input(f"got.{field}", getattr(got, field)) for field in fields
        }
        inputs |= {"gate_up": work.input("gate_up", gate_up), "down": work.input("down", down)}
        shape, groups = _check_inputs(inputs)

        out, y = work.result(out, ArraySpec(inputs["got.x"].shape, shape.dtype), inputs)
        gated = work.own(new_array(ArraySpec((groups.capacity, shape.intermediate), shape.dtype)))

        x, sms = inputs["got.x"].address, work.gpu.sms
        if scales := inputs.get("got.scales"):
            # `y` has room for the rows, and is not written again until they have been read.
            packed = scales.dtype == "int32"
            work.launch(_plan.dequantize(shape, groups, sms, x, scales.address, packed, y))
            x = y
        work.launch(_plan.matmul(shape, groups, sms, x, inputs["gate_up"].address, gated, True))
        work.launch(_plan.matmul(shape, groups, sms, gated, inputs["down"].address, y, False))
    return out


def _check_inputs(inputs: dict[str, View]) -> tuple[_plan.ExpertShape, _plan.Groups]:
    x, counts, offsets = inputs["got.x"], inputs["got.counts"], inputs["got.offsets"]
    check_array("got.counts", counts, (None,), ("int32",))
    (num_experts,) = counts.shape
    check_array("got.offsets", offsets, (num_experts + 1,), ("int32",))
    *rows, hidden = x.shape
    shape = _plan.ExpertShape.of(inputs["gate_up"], inputs["down"], num_experts, hidden)

    scales = inputs.get("got.scales")
    check_array("got.x", x, x.shape, (FP8, "uint8") if scales else (shape.dtype,))
    if scales:
        width = ceil_div(hidden, SCALE_CHANNELS * (4 if scales.dtype == "int32" else 1))
        check_array("got.scales", scales, (*rows, width), ("float32", "int32"))
    return shape, _plan.Groups(counts.address, offsets.address, num_experts, math.prod(rows))
