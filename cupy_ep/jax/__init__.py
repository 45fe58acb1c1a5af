"""Differentiable dispatch and combine on JAX arrays, under jit, grad, scan and checkpoint.

A backward pass dispatches and combines too, so all ranks must run the same backward passes.
"""

import dataclasses
import weakref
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

# For each handle, the array that shows the weights which it holds.
_weights_in: weakref.WeakKeyDictionary[Handle, Any] = weakref.WeakKeyDictionary()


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
    require_arrays(x=x, topk_idx=topk_idx, topk_weights=topk_weights)
    if topk_weights is not None:
        topk_weights = jnp.asarray(topk_weights, jnp.float32)
    op = ops.Dispatch.of(buffer, layout, expert_alignment, capacity)
    source = jax.ShapeDtypeStruct(*op.results()["source"])
    arrays = _dispatch(op, routing := op.routing(x, source), x, topk_idx, topk_weights)
    handle = routing.handle(buffer, arrays.pop("handle"))
    _weights_in[handle] = arrays["topk_weights"]
    return Dispatched(**arrays, handle=handle)


def combine(buffer: Buffer, y: jax.Array, got: Dispatched) -> jax.Array:
    """`buffer.combine` for a result of this module's `dispatch`.

    Gradients flow to `y` and, where the combine applies them, to `got.topk_weights`.
    """
    if not isinstance(got, Dispatched) or not isinstance(got.source, jax.Array):
        raise TypeError(f"got must come from cupy_ep.jax.dispatch, got {got!r}")
    require_arrays(y=y)
    routing, handle = ops.Routing.of(buffer, got.handle), got.handle.array
    ops.Combine(routing, True).results(jax.typeof(y), handle)  # Checks y before it is reshaped.
    y, weights = y.reshape(*got.source.shape, y.shape[-1]), got.topk_weights
    if routing.layout == "rank":
        weights = None
    elif weights is None or weights is not _weights_in.get(got.handle):
        y, weights = _weighted(y, weights, got.source), None
    return _combine(routing, y, weights, handle)


def _weighted(y: Any, weights: Any, source: Any) -> Any:
    """For weights that may have been replaced since the dispatch."""
    if (shape := getattr(weights, "shape", None)) != source.shape:
        raise ValueError(f"got.topk_weights must have shape {source.shape}, got {shape}")
    # Unused rows may hold NaN, which must not reach the weights' gradient.
    return (jnp.where(source[..., None] < 0, 0, y) * weights[..., None]).astype(y.dtype)


def _dispatched(op: ops.Dispatch, routing: ops.Routing, *inputs: Any) -> dict[str, Any]:
    return call(op, *inputs)


def _dispatch_forward(op: ops.Dispatch, routing: ops.Routing, *inputs: Any) -> tuple[Any, Any]:
    """An input that needs no gradient keeps no handle, and so costs no exchange."""
    arrays, (x, _, weights) = call(op, *(one and one.value for one in inputs)), inputs
    return arrays, [arrays["handle"] if one and one.perturbed else None for one in (x, weights)]


def _dispatch_backward(
    op: ops.Dispatch, routing: ops.Routing, handles: Any, gradients: dict[str, Any]
) -> tuple[Any, ...]:
    def bring_home(op: Any, gradient: Any, handle: Any) -> Any:
        is_needed = handle is not None and not isinstance(gradient, SymbolicZero)
        return call(op, gradient, handle)["out"] if is_needed else None

    of_weights = bring_home(ops.CombineWeights(routing), gradients["topk_weights"], handles[1])
    return bring_home(ops.Combine(routing, False), gradients["x"], handles[0]), None, of_weights


def _combined(routing: ops.Routing, y: Any, weights: Any, handle: Any) -> Any:
    """`weights` only takes their gradient: their values are in the handle."""
    return call(ops.Combine(routing, weights is not None), y, handle)["out"]


def _combine_forward(routing: ops.Routing, y: Any, weights: Any, handle: Any) -> tuple[Any, Any]:
    out = _combined(routing, y.value, weights and weights.value, handle.value)
    kept = y.value if weights and weights.perturbed else None
    return out, (handle.value, kept, weights and weights.value)


def _combine_backward(routing: ops.Routing, kept: Any, of_out: Any) -> tuple[Any, ...]:
    if isinstance(of_out, SymbolicZero):
        return None, None, None
    handle, y, weights = kept
    gradients = call(ops.CombineBackward(routing, weights is not None), of_out, y, handle)
    return gradients["of_y"], gradients.get("of_weights"), None


_dispatch = jax.custom_vjp(_dispatched, nondiff_argnums=(0, 1))
_dispatch.defvjp(_dispatch_forward, _dispatch_backward, symbolic_zeros=True)
_combine = jax.custom_vjp(_combined, nondiff_argnums=(0,))
_combine.defvjp(_combine_forward, _combine_backward, symbolic_zeros=True)
