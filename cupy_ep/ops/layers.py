"""The ops of a Router and of a MoE.

Weights that are the framework's own are inputs, so that the op follows the program's changes to
them. `of` returns those, with None for the others, which stay with their named owner.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..compilers import find
from ..moe import MoE
from ..plan.moe import INPUTS, LAYER_ARRAYS, plan_moe
from ..plan.plans import Description
from ..plan.router import ROUTER_ARRAYS, Rule, plan_route
from ..router import Router, route_by
from ..runtime.arrays import describe
from ..runtime.devices import Gpu, current_gpu
from ..runtime.submission import Submission
from .site import Results, Site, allocated_by, at, described, lent


@dataclass(frozen=True)
class Route:
    """From `x` and the weights, "topk_idx" and "topk_weights"."""

    router_name: str
    rule: tuple[Any, ...]

    @classmethod
    def of(cls, router: Router, array_type: type) -> tuple[Route, list[Any]]:
        weights = router.weight, router.bias, router.logit_bias
        # Such a Router may be made inside a trace, and one program serves all of its rule.
        are_inputs = all(one is None or isinstance(one, array_type) for one in weights)
        return cls("" if are_inputs else router._name, router._rule), _only(array_type, weights)

    def results(self, x: Any, *weights: Any) -> Results:
        gpu = current_gpu()
        given = described(x=x) | _described(gpu, ROUTER_ARRAYS, weights, self._own)
        names = {"out[0]": "topk_idx", "out[1]": "topk_weights"}
        new = allocated_by(plan_route(given, gpu.hardware, Rule(*self.rule)))
        return {names.get(name, name): spec for name, spec in new.items()}

    def run(self, site: Site, x: Any, *weights: Any) -> dict[str, Any]:
        x, *given = lent(site, x, *weights)
        ids, chosen = route_by(Rule(*self.rule), x, _merged(given, self._own), None, **at(site))
        return {"topk_idx": ids, "topk_weights": chosen}

    @property
    def _own(self) -> list[Any]:
        router = find(self.router_name) if self.router_name else None
        return [getattr(router, name, None) for name in ROUTER_ARRAYS]


@dataclass(frozen=True)
class Layer:
    """From `x`, `topk_idx`, `topk_weights`, `num_tokens` and the weights, "out"."""

    moe_name: str

    @classmethod
    def of(cls, moe: MoE, array_type: type) -> tuple[Layer, list[Any]]:
        return cls(moe._name), _only(array_type, moe._weights)

    def results(self, *arrays: Any) -> Results:
        moe = find(self.moe_name)
        endpoint, weights = moe._buffer._endpoint, arrays[len(INPUTS) :]
        given = described(**dict(zip(INPUTS, arrays, strict=False)))
        given |= _described(endpoint.gpu, LAYER_ARRAYS, weights, moe._weights)
        given["scratch"] = Description((moe.scratch_bytes,), "uint8", 1)
        plan = plan_moe(given, endpoint.planner, endpoint.hardware, moe._recipe, False)
        return allocated_by(plan)

    def run(self, site: Site, *arrays: Any) -> dict[str, Any]:
        moe, given = find(self.moe_name), lent(site, *arrays)
        weights = _merged(given[len(INPUTS) :], moe._weights)
        return {"out": moe._run(given[: len(INPUTS)], weights, None, **at(site))}


def _only(array_type: type, arrays: Sequence[Any]) -> list[Any]:
    return [one if isinstance(one, array_type) else None for one in arrays]


def _merged(given: Sequence[Any], own: Sequence[Any]) -> list[Any]:
    return [b if a is None else a for a, b in zip(given, own, strict=True)]


def _described(
    gpu: Gpu, names: Sequence[str], given: Sequence[Any], own: Sequence[Any]
) -> dict[str, Description]:
    others = [b if a is None else None for a, b in zip(given, own, strict=True)]
    with Submission(gpu, "cupy_ep.ops", None) as work:
        kinds = zip(names, work.read(names, others)[0], strict=True)
        found = {name: describe(name, kind, gpu.index) for name, (kind, *_) in kinds if kind}
    return found | described(**dict(zip(names, given, strict=True)))
