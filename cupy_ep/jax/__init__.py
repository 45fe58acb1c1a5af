"""Differentiable dispatch and combine on JAX arrays, under jit, grad, scan and checkpoint.

A backward pass dispatches and combines too, so all ranks must run the same backward passes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .. import Buffer, Dispatched, Handle, ops
from .primitive import call, require_arrays

__all__ = ["combine", "dispatch"]

jax.tree_util.register_dataclass(Dispatched, [f.name for f in dataclasses.fields(Dispatched)], [])
jax.tree_util.register_pytree_node(
    Handle, lambda handle: ([handle.array], handle.facts), lambda facts, own: Handle(own[0], facts)
)


def dispatch(
    buffer: Buffer,
    x: jax.Array,
    topk_idx: jax.Array,
    topk_weights: jax.Array | None = None,
    *,
    layout: str = "expert",
    expert_alignment: int = 1,
    capacity: int | None = None,
) -> Dispatched:
    """`buffer.dispatch`, whose result is a pytree. Gradients flow to `x` and `topk_weights`.

    Rows that hold no token are zero, so that they add nothing to the experts' gradients.
    """
    require_arrays(x=x, topk_idx=topk_idx, optional={"topk_weights": topk_weights})
    if topk_weights is not None:
        topk_weights = jnp.asarray(topk_weights, jnp.float32)
    op = ops.Dispatch.of(buffer, layout, expert_alignment, capacity)
    source = jax.ShapeDtypeStruct(*op.results()["source"])
    arrays = _dispatch(op, routing := op.routing(x, source), x, topk_idx, topk_weights)
    handle = routing.handle(buffer, arrays.pop("handle"))
    return Dispatched(**arrays, handle=handle)


def combine(buffer: Buffer, y: jax.Array, got: Dispatched) -> jax.Array:
    """`buffer.combine` for a result of this module's `dispatch`.

    Gradients flow to `y` and, where the combine applies them, to `got.topk_weights`.
    """
    if not isinstance(got, Dispatched) or not isinstance(got.source, jax.Array):
        raise TypeError(f"got must come from cupy_ep.jax.dispatch, got {got!r}")
    require_arrays(y=y)
    routing, handle = ops.Routing.of(buffer, got.handle), got.handle.array
    ops.Combine(routing).results(jax.typeof(y), None, handle)  # Checks y before it is reshaped.
    y, weights = y.reshape(*got.source.shape, y.shape[-1]), None
    if routing.layout != "rank":
        require_arrays(**{"got.topk_weights": got.topk_weights})
        weights = jnp.asarray(got.topk_weights, jnp.float32)
    return _combine(routing, y, weights, handle)


def _dispatched(op: ops.Dispatch, routing: ops.Routing, *inputs: Any) -> dict[str, Any]:
    return call(op, *inputs)


def _dispatch_forward(op: ops.Dispatch, routing: ops.Routing, *inputs: Any) -> tuple[Any, Any]:
    """An input that needs no gradient keeps no handle, and so costs no exchange."""
    arrays, (x, _, weights) = call(op, *(one and one.value for one in inputs)), inputs
    return arrays, [arrays["handle"] if one and one.perturbed else None for one in (x, weights)]


def _dispatch_backward(
    op: ops.Dispatch, routing: ops.Routing, handles: Any, gradients: dict[str, Any]
) -> tuple[Any, ...]:
    def bring_home(op: Any, gradient: Any, *rest: Any) -> Any:
        is_needed = rest[-1] is not None and not isinstance(gradient, SymbolicZero)
        return call(op, gradient, *rest)["out"] if is_needed else None

    of_weights = bring_home(ops.CombineWeights(routing), gradients["topk_weights"], handles[1])
    return bring_home(ops.Combine(routing), gradients["x"], None, handles[0]), None, of_weights


def _combined(routing: ops.Routing, y: Any, weights: Any, handle: Any) -> Any:
    return call(ops.Combine(routing), y, weights, handle)["out"]


def _combine_forward(routing: ops.Routing, *inputs: Any) -> tuple[Any, Any]:
    y, weights, handle = (one and one.value for one in inputs)
    kept = y if inputs[1] and inputs[1].perturbed else None
    return _combined(routing, y, weights, handle), (kept, weights, handle)


def _combine_backward(routing: ops.Routing, kept: Any, of_out: Any) -> tuple[Any, ...]:
    if isinstance(of_out, SymbolicZero):
        return None, None, None
    gradients = call(ops.CombineBackward(routing), of_out, *kept)
    return gradients["of_y"], gradients.get("of_weights"), None


_dispatch = jax.custom_vjp(_dispatched, nondiff_argnums=(0, 1))
_dispatch.defvjp(_dispatch_forward, _dispatch_backward, symbolic_zeros=True)
_combine = jax.custom_vjp(_combined, nondiff_argnums=(0,))
_combine.defvjp(_combine_forward, _combine_backward, symbolic_zeros=True)
