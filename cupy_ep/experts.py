"""The experts of a MoE layer, in a form that a CUDA graph can hold.

CuPy refuses cuBLAS during capture, and a loop over experts would need their counts on the host.
"""

import sys
from typing import Any

from .calls import executor
from .calls.call import Allocator, Call
from .plan.experts import SWIGLU
from .results import Dispatched
from .runtime.arrays import is_tensor
from .runtime.devices import current_gpu
from .runtime.submission import Submission

__all__ = ["swiglu"]


def swiglu(
    got: Dispatched,
    gate_up: Any,
    down: Any,
    *,
    out: Any = None,
    allocator: Allocator | None = None,
    stream: Any = None,
) -> Any:
    """Each row through its expert: `(silu(x @ gate.T) * (x @ up.T)) @ down.T`.

    Sums are in float32. FP8 rows and the intermediate values are rounded to the weights' dtype.

    Args:
        got: A dispatch's result in the expert or batched layout, in the weights' dtype or FP8.
        gate_up: [local experts, 2 * intermediate, hidden], bfloat16 or float16, gate rows first.
        down: [local experts, hidden, intermediate]; intermediate is a multiple of 8.
        out: An array to write into.
        allocator: From a shape and a dtype's name, makes the scratch, and `out` if that is None.
        stream: By default the current stream of the framework that owns `gate_up`.

    Returns:
        The `y` for `combine`. Rows that hold no token are left unwritten.
    """
    if not isinstance(got, Dispatched):
        raise TypeError(f"got must be a Dispatched, got {type(got).__name__}")
    if got.offsets is None:
        raise ValueError("got must be in the expert or batched layout, got the rank layout")

    for name, array in (("got.x", got.x), ("gate_up", gate_up), ("down", down)):
        if is_tensor(array) and array.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise ValueError(
                f"{name} must not require grad, since swiglu has no backward pass: call it under "
                f"torch.no_grad(), or pass {name}.detach()"
            )

    gpu = current_gpu()
    arrays = [got.x, got.scales, got.counts, got.offsets, gate_up, down, out, None]
    with Submission(gpu, "cupy_ep.swiglu", stream, gate_up) as work:
        call = Call(work, SWIGLU, arrays, (gpu.sms,), allocator)
        return executor.run(work, call)[SWIGLU.arrays.index("out")]
