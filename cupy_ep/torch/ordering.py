"""Keeps torch.compile from dropping, reordering or repeating calls that all ranks make together."""

from functools import cache, partial
from typing import Any

from torch._functorch import config
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import SAC_IGNORED_OPS, CheckpointPolicy

_collectives: list[Any] = []


def declare_collective(op: Any) -> None:
    _register_effectful_op(op, _EffectType.ORDERED)
    _collectives.append(op)
    # A checkpoint's policy would otherwise overrule `forbid_recomputing`.
    SAC_IGNORED_OPS.add(op)


@cache
def prepare_inductor() -> None:
    """Called once something is traced, since importing Inductor takes seconds.

    Inductor files an effect's order under a name that its scheduler does not look up
    (pytorch/pytorch#188301), so each call is made to depend on the one before it here.
    """
    from torch._inductor import lowering

    for op in _collectives:
        handler = lowering.fallback_handler(op, add_to_fallback_set=False)
        lowering.register_lowering(op, type_promotion_kind=None)(partial(_lower, handler))


def _lower(handler: Any, *arguments: Any) -> Any:
    from torch._inductor.virtualized import V

    results = handler(*arguments)
    calls = [one for one in V.graph.operations if getattr(one, "op_overload", 0) in _collectives]
    if len(calls) > 1:
        V.graph.additional_buffer_deps[calls[-1].get_operation_name()].add(calls[-2].get_name())
    return results


def forbid_recomputing() -> None:
    """Of the op that is being traced. Each rank would otherwise decide that by its own sizes."""
    if "recompute" in (meta := get_current_meta()):
        meta["recompute"] = CheckpointPolicy.MUST_SAVE


def require_no_memory_budget() -> None:
    """Under one, PyTorch recomputes even what must be saved, if the sizes suggest it."""
    if (budget := config.activation_memory_budget) < 1:
        raise ValueError(
            f"activation_memory_budget must be 1, got {budget}, at which PyTorch may repeat an "
            "exchange: use torch.utils.checkpoint"
        )
