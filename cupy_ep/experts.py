"""The experts of a MoE layer, in a form that a CUDA graph can hold.

CuPy refuses cuBLAS during capture, and a loop over experts would need their counts on the host.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from .calls import executor
from .calls.call import Allocator, Call
from .compilers import untraced
from .plan.checks import check_number
from .plan.experts import SWIGLU
from .results import Dispatched, Handle
from .runtime.arrays import require_no_grad
from .runtime.devices import current_gpu
from .runtime.submission import Submission

__all__ = ["Experts", "swiglu"]


@dataclass(frozen=True, eq=False, repr=False)
class Experts:
    """Some experts' weights, for a `MoE`. The attributes are the arguments of `swiglu`."""

    gate_up: Any
    down: Any
    _: KW_ONLY
    gate_up_scales: Any = None
    down_scales: Any = None
    gate_up_bias: Any = None
    down_bias: Any = None
    limit: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", _checked_limit(self.limit))


@untraced
def swiglu(
    got: Dispatched,
    gate_up: Any,
    down: Any,
    *,
    gate_up_scales: Any = None,
    down_scales: Any = None,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    limit: float | None = None,
    out: Any = None,
    allocator: Allocator | None = None,
    stream: Any = None,
) -> Any:
    """Each row through its expert: `(silu(x @ gate.T) * (x @ up.T)) @ down.T`.

    Sums are in float32. The rows and the intermediate values are rounded to the weights' dtype: if
    that is FP8, with a scale for each 128 channels.

    Args:
        got: A dispatch's result in the expert or batched layout, in bfloat16, float16 or FP8.
        gate_up: [local experts, 2 * intermediate, hidden], gate rows first.
        down: [local experts, hidden, intermediate]. Its rows are a multiple of 16 bytes.
        gate_up_scales: With e4m3 weights, a float32 factor for each block of 128 x 128.
        down_scales: Likewise.
        gate_up_bias: [local experts, 2 * intermediate], in the result's dtype.
        down_bias: [local experts, hidden], likewise.
        limit: If given, the activation is gpt-oss's: with `gate` at most the limit and `up` within
            it, `gate * sigmoid(1.702 * gate) * (up + 1)`.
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
    weights = gate_up, down, gate_up_scales, down_scales, gate_up_bias, down_bias
    arrays = [got.x, got.scales, got.counts, got.offsets, *weights, None, out]
    require_no_grad("swiglu", SWIGLU.arrays, arrays)

    gpu = current_gpu()
    dtype = got.handle.facts.dtype if isinstance(got.handle, Handle) else "bfloat16"
    facts = gpu.hardware, dtype, _checked_limit(limit)
    with Submission(gpu, "cupy_ep.swiglu", stream, gate_up) as work:
        return executor.run(work, Call(work, SWIGLU, arrays, facts, allocator))[-1]


def _checked_limit(limit: Any) -> float | None:
    if limit is not None and check_number("limit", limit) <= 0:
        raise ValueError(f"limit must be positive, got {limit}")
    return None if limit is None else float(limit)
