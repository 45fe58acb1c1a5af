"""A Router's and a MoE's calls, as JAX traces them."""

from collections.abc import Sequence
from typing import Any

import jax

from .. import functional
from ..functional import Site
from ..plan.moe import INPUTS, LAYER_ARRAYS, plan_moe
from ..plan.plans import Description
from ..plan.router import ROUTER_ARRAYS, Rule, plan_route
from ..runtime.arrays import describe
from ..runtime.devices import Gpu, current_gpu
from ..runtime.submission import Submission
from .primitive import call, described


def route(router: Any, x: Any, weights: Sequence[Any]) -> tuple[Any, Any]:
    gpu = current_gpu()
    ours, given = _split(gpu, ROUTER_ARRAYS, weights)
    plan = plan_route(given | described(x=x), gpu.hardware, router._rule)
    # A Router of JAX arrays may have been made inside the trace, and be gone by the time it runs.
    are_ours = all(a is b for a, b in zip(ours, weights, strict=True))
    arrays = call([plan], _run_route, ("" if are_ours else router._name, router._rule), (x, *ours))
    return arrays["out[0]"], arrays["out[1]"]


def moe(layer: Any, inputs: Sequence[Any]) -> Any:
    endpoint = layer._buffer._endpoint
    ours, given = _split(endpoint.gpu, LAYER_ARRAYS, layer._weights)
    given |= described(**dict(zip(INPUTS, inputs, strict=True)))
    given["scratch"] = Description((layer.scratch_bytes,), "uint8", 1)
    plan = plan_moe(given, endpoint.planner, endpoint.hardware, layer._recipe, False)
    return call([plan], _run_moe, [layer._name], (*inputs, *ours))["out"]


def _split(
    gpu: Gpu, names: Sequence[str], arrays: Sequence[Any]
) -> tuple[list[Any], dict[str, Description]]:
    """Those that are JAX's with None for the others, and descriptions of all."""
    ours = [one if isinstance(one, jax.Array) else None for one in arrays]
    others = [None if isinstance(one, jax.Array) else one for one in arrays]
    with Submission(gpu, "cupy_ep.jax", None) as work:
        kinds = zip(names, work.read(names, others)[0], strict=True)
        given = {name: describe(name, kind, gpu.index) for name, (kind, *_) in kinds if kind}
    return ours, given | described(**dict(zip(names, ours, strict=True)))


def _run_route(site: Site, router: str, rule: Rule, x: Any, *weights: Any) -> None:
    functional.route(site, router, rule, x, weights)


def _run_moe(site: Site, layer: str, *arrays: Any) -> None:
    functional.moe(site, layer, arrays[: len(INPUTS)], arrays[len(INPUTS) :])
