"""A Router's and a MoE's calls, as torch.compile traces them."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import MoE, Router, ops
from . import library


def route(router: Router, x: torch.Tensor) -> tuple[Any, Any]:
    op, weights = ops.Route.of(router, torch.Tensor)
    return library.route(x, *weights, op.router_name, *op.rule, True)


def moe(layer: MoE, inputs: Sequence[Any]) -> Any:
    if not all(one is None or isinstance(one, torch.Tensor) for one in inputs):
        raise TypeError("under torch.compile, a MoE's inputs must all be PyTorch tensors")
    op, weights = ops.Layer.of(layer, torch.Tensor)
    return library.moe(*inputs, weights, op.moe_name, True)
