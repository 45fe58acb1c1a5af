"""A Router's and a MoE's calls, as torch.compile traces them.

Weights that are tensors are inputs of the op, so that it follows the graph's changes to them.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..plan.moe import INPUTS, LAYER_ARRAYS
from ..plan.router import ROUTER_ARRAYS
from ..runtime.arrays import require_no_grad
from . import ops
from .ordering import never_recomputed


def route(router: Any, x: torch.Tensor, weights: Sequence[Any]) -> tuple[Any, Any]:
    require_no_grad("a Router", ("x", *ROUTER_ARRAYS), (x, *weights))
    # With no name in it, one graph serves all routers of the same rule.
    are_tensors = all(one is None or isinstance(one, torch.Tensor) for one in weights)
    name = "" if are_tensors else router._name
    return ops.route(x, *_tensors(weights), name, *router._rule, True)


def moe(layer: Any, inputs: Sequence[Any]) -> Any:
    if not all(one is None or isinstance(one, torch.Tensor) for one in inputs):
        raise TypeError("under torch.compile, a MoE's inputs must all be PyTorch tensors")
    require_no_grad("a MoE", (*INPUTS, *LAYER_ARRAYS), (*inputs, *layer._weights))
    return _moe(*inputs, _tensors(layer._weights), layer._name)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _moe(*arguments: Any) -> Any:
    with never_recomputed():
        return ops.moe(*arguments, True)


def _tensors(arrays: Sequence[Any]) -> list[Any]:
    return [one if isinstance(one, torch.Tensor) else None for one in arrays]
