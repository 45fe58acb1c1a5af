"""Plans of the passes over a dispatch's rows that training needs."""

import math
from collections.abc import Mapping
from functools import cache

from .builds import element_constants
from .formats import ArraySpec
from .kernels import Kernel
from .plans import Description, Operands, Operation, Plan
from .sizes import ceil_div
from .structs import Address

_WARPS, _BLOCKS_PER_SM = 4, 16


@cache
def row_kernel(name: str, dtype: str, hidden: int) -> Kernel:
    return Kernel(name, {"kThreads": 32 * _WARPS, "kHidden": hidden} | element_constants(dtype))


def plan_weigh_gradients(given: Mapping[str, Description], sms: int) -> Plan:
    operands, rows = Operands(given), given["rows"]
    of_weights = ArraySpec(given["source"].shape, "float32")
    return _plan(
        operands,
        row_kernel("weigh_gradients", rows.dtype, rows.shape[-1]),
        sms,
        rows=operands.output("rows", ArraySpec(rows.shape, rows.dtype)),
        y=operands.input("y", rows.shape, (rows.dtype,)),
        weights=operands.input("weights"),
        of_weights=operands.output("of_weights", of_weights) if "y" in given else 0,
    )


def plan_widen_rows(given: Mapping[str, Description], sms: int, dtype: str) -> Plan:
    operands, shape = Operands(given), given["x"].shape
    return _plan(
        operands,
        row_kernel("widen_rows", dtype, shape[-1]),
        sms,
        x=operands.input("x"),
        scales=operands.input("scales"),
        out=operands.output("out", ArraySpec(shape, dtype)),
    )


def _plan(operands: Operands, kernel: Kernel, sms: int, **arrays: Address) -> Plan:
    capacity, source = math.prod(operands.given["source"].shape), operands.input("source")
    blocks = min(ceil_div(capacity, _WARPS), sms * _BLOCKS_PER_SM)
    launch = kernel.launch(blocks, source=source, capacity=capacity, **arrays)
    return Plan(operands, [[launch]] if capacity else [])


WEIGH_GRADIENTS = Operation(plan_weigh_gradients, ("rows", "y", "source", "weights", "of_weights"))
WIDEN_ROWS = Operation(plan_widen_rows, ("x", "scales", "source", "out"))
