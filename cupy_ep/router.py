"""Chooses each token's experts, on the GPU."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .calls import executor
from .calls.call import Allocator, Call
from .compilers import adapter_for, register, untraced
from .plan.router import ROUTE, ROUTER_ARRAYS, Rule
from .runtime.arrays import require_no_grad
from .runtime.devices import current_gpu
from .runtime.submission import Submission


@dataclass(frozen=True, eq=False, repr=False)
class Router:
    """`router(x)` gives each token's `(topk_idx, topk_weights)`.

    A token's result depends on nothing but that token. Ties go to the lower id.

    Attributes:
        weight: [experts, hidden] bfloat16, float16 or float32. Logits are summed in float32.
        top_k: Experts for each token.
        scoring: The scores are the "softmax" or the "sigmoid" of the logits.
        bias: [experts] float32, added to the scores for choosing only.
        num_groups: Runs of experts. A group ranks by the sum of its two best biased scores.
        top_groups: A token's experts come from so many of the best groups.
        normalize: Whether the chosen scores are divided by their sum.
        scale: A last factor on the weights.
        logit_bias: [experts] float32, added to the logits.
    """

    weight: Any
    top_k: int
    _: KW_ONLY
    scoring: str = "softmax"
    bias: Any = None
    num_groups: int = 1
    top_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    logit_bias: Any = None
    _rule: Rule = field(init=False)
    _name: str = field(init=False)

    @untraced
    def __post_init__(self) -> None:
        shape = tuple(getattr(self.weight, "shape", ()))
        if len(shape) != 2 or not shape[1]:
            found = list(shape) if shape else type(self.weight).__name__
            raise ValueError(f"weight must be an array of shape [experts, hidden], got {found}")
        options = {name: getattr(self, name) for name in Rule._fields}
        object.__setattr__(self, "_rule", Rule.checked(shape[0], **options))
        object.__setattr__(self, "_name", register(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy needs a name of its own."""
        vars(self).update(state, _name=register(self))

    def __call__(
        self,
        x: Any,
        *,
        out: tuple[Any, Any] | None = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> tuple[Any, Any]:
        """int32 ids and float32 weights, both [T, top_k], with the best expert first.

        Args:
            x: [T, hidden] bfloat16, float16 or float32.
            out: A pair of arrays to write into.
            allocator: From a shape and a dtype's name, makes the scratch, and by default `out`.
            stream: By default the current stream of the framework that owns `x`.
        """
        weights = self.weight, self.bias, self.logit_bias
        is_plain = out is None and allocator is None and stream is None
        if is_plain and (adapter := adapter_for(x, *weights)):
            require_no_grad("a Router", ("x", *ROUTER_ARRAYS), (x, *weights))
            return adapter.route(self, x)
        return route_by(self._rule, x, weights, out, allocator, stream)


@untraced
def route_by(
    rule: Rule, x: Any, weights: Sequence[Any], out: Any, allocator: Allocator | None, stream: Any
) -> tuple[Any, Any]:
    """The `weights` are those of ROUTER_ARRAYS."""
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"out must be a pair of arrays, got {type(out).__name__}")
    arrays = [x, *weights, None, *(out or (None, None))]
    require_no_grad("a Router", ROUTE.arrays, arrays)
    gpu = current_gpu()
    with Submission(gpu, "cupy_ep.route", stream, x) as work:
        call = Call(work, ROUTE, arrays, (gpu.hardware, rule), allocator)
        *_, topk_idx, topk_weights = executor.run(work, call)
    return topk_idx, topk_weights
