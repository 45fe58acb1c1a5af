"""A Router's and a MoE's calls, as JAX traces them."""

from collections.abc import Sequence
from typing import Any

import jax

from .. import MoE, Router, ops
from .primitive import call, require_arrays


def route(router: Router, x: Any) -> tuple[Any, Any]:
    require_arrays(x=x)
    op, weights = ops.Route.of(router, jax.Array)
    results = call(op, x, *weights)
    return results["topk_idx"], results["topk_weights"]


def moe(layer: MoE, inputs: Sequence[Any]) -> Any:
    optional = dict(zip(("topk_idx", "topk_weights", "num_tokens"), inputs[1:], strict=True))
    require_arrays(x=inputs[0], optional=optional)
    op, weights = ops.Layer.of(layer, jax.Array)
    return call(op, *inputs, *weights)["out"]
