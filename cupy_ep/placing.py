"""Puts a new layer's weights on the GPU, with its experts in the order of the buffer's slots."""

import dataclasses
import zlib
from typing import Any, TypeVar

import numpy as np

from .experts import Experts
from .placement import Placement, balance
from .plan.checks import check_type
from .plan.sizes import FP8, Geometry
from .ranks import Ranks
from .router import Router
from .runtime.dlpack import Fp8Array
from .runtime.libraries import cupy
from .slots import Slots, gathered

_Part = TypeVar("_Part", Router, Experts)


def checksum(*arrays: Any) -> str:
    return f"{zlib.crc32(b''.join(array.tobytes() for array in arrays)):08x}"


def name_of_layer(number: int, router: Router, shared: Experts | None) -> str:
    """From what every rank reads, so that ranks can tell if theirs is the same."""
    fields = [*vars(router).values(), *(vars(shared).values() if shared else ())]
    arrays = (one for one in fields if isinstance(one, np.ndarray))
    return f"{number}, of checksum {checksum(*arrays, np.array(repr(router._rule)))}"


def count_of(experts: Experts) -> int | None:
    """None if the weights are no arrays, which the layer's own checks then name."""
    return next(iter(getattr(experts.down, "shape", ())), None)


def default_placement(geometry: Geometry, num_experts: int) -> Placement:
    """Each expert stays on the rank that it has with no spare slots, as far as the load allows."""
    if (extra := geometry.num_experts - num_experts) < 0:
        raise ValueError(
            f"router.weight must have at most the buffer's {geometry.num_experts} experts, "
            f"got {num_experts}"
        )
    if not extra:
        return Placement(np.arange(num_experts), geometry.num_ranks)
    ranks, node = geometry.num_ranks, geometry.nodes.size
    return balance(np.ones(num_experts), ranks, extra=extra, ranks_per_node=node)


def check_placement(ranks: Ranks, placement: Placement, num_experts: int) -> None:
    """Collective: it must fit the buffer, and be the same on all ranks."""
    check_type("placement", placement, Placement)
    wanted = num_experts, ranks.geometry.num_experts, ranks.geometry.num_ranks
    if (placement.num_experts, len(placement.experts), placement.num_ranks) != wanted:
        raise ValueError(
            "placement must have the router's {} experts in the buffer's {} slots on {} ranks, "
            "got {}".format(*wanted, placement)
        )
    facts = {"the checksum of placement.experts": checksum(placement.experts)}
    ranks.require_same("placements", facts)


def require_known_order(ranks: Ranks, experts: Experts, placement: Placement) -> None:
    """If a rank has as many slots as there are experts, weights in either order look alike."""
    num_experts = placement.num_experts
    if (
        count_of(experts) == num_experts == len(ranks.own_slots)
        and not np.array_equal(placement.experts, np.arange(num_experts))
        and not Slots.of(ranks.gpu, experts, num_experts, len(placement.experts), None)
    ):
        raise ValueError(
            f"experts may be all {num_experts} in order, or those in this rank's {num_experts} "
            "slots: pass all with no placement, and then call rebalance"
        )


def in_slots(
    ranks: Ranks, experts: Experts, num_experts: int, given: Placement | None
) -> tuple[Experts, Slots]:
    """Weights that another layer already has stay where they are, and the two share its Slots."""
    declared = None if given is None else given.experts
    if slots := Slots.of(ranks.gpu, experts, num_experts, ranks.geometry.num_experts, declared):
        if given is not None and not np.array_equal(given.experts, slots.experts):
            raise ValueError(
                "placement must be that of the layer which has these experts, or had them last, "
                "or None: for another, call rebalance or pass new arrays"
            )
        return experts, slots
    placement = given or default_placement(ranks.geometry, num_experts)
    layer = Slots.layer_of(ranks.gpu, experts)
    is_in_order = np.array_equal(placement.experts, np.arange(num_experts))
    if count_of(experts) != num_experts:
        if not (given or is_in_order):
            raise ValueError(
                f"experts must be all {num_experts} of the router's, or come with a placement, "
                f"since the buffer has {len(placement.experts)} slots"
            )
    elif isinstance(experts.down, np.ndarray) or not is_in_order:
        experts = gathered(ranks.gpu, experts, num_experts, placement.experts[ranks.own_slots])
    return on_gpu(experts), Slots(ranks.gpu, placement.experts, layer)


def on_gpu(part: _Part) -> _Part:
    """With a copy in place of each NumPy array."""

    def upload(array: Any) -> Any:
        array = np.ascontiguousarray(array)
        if array.dtype == FP8:
            return Fp8Array(cupy.asarray(array.view("uint8")))
        return cupy.asarray(array)

    arrays = {name: upload(one) for name, one in vars(part).items() if isinstance(one, np.ndarray)}
    return dataclasses.replace(part, **arrays) if arrays else part
