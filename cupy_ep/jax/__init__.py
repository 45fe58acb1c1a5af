"""Differentiable dispatch and combine on JAX arrays, under jit, grad, scan and checkpoint.

A backward pass dispatches and combines too, so all ranks must run the same backward passes.
"""

import dataclasses
import weakref
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .. import Buffer, Dispatched, Handle, functional
from ..compilers import find
from ..functional import Routed, Site, name_of, new_handle
from ..plan.calls import plan_combine, plan_combine_weights, plan_dispatch
from ..plan.checks import as_integer
from ..plan.formats import Options, ResultFormat
from ..plan.plans import Description, Plan
from ..plan.rows import plan_weigh_gradients
from .primitive import call, described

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
    alignment = as_integer("expert_alignment", expert_alignment)
    options = Options(layout, expert_alignment=alignment, capacity=as_integer("capacity", capacity))
    if described(topk_weights=topk_weights):
        topk_weights = jnp.asarray(topk_weights, jnp.float32)
    plan = _plan_dispatch(name_of(buffer), options, x, topk_idx, topk_weights)
    rows = plan.form.rows
    routed = Routed(name_of(buffer), rows.layout, rows.alignment, rows.capacity, plan.tokens)
    arrays = _dispatch(routed, x, topk_idx, topk_weights)
    handle = new_handle(buffer, arrays.pop("handle"), rows, plan.tokens)
    _weights_in[handle] = arrays["topk_weights"]
    return Dispatched(**arrays, handle=handle)


def combine(buffer: Buffer, y: jax.Array, got: Dispatched) -> jax.Array:
    """`buffer.combine` for a result of this module's `dispatch`.

    Gradients flow to `y` and, where the combine applies them, to `got.topk_weights`.
    """
    if not isinstance(got, Dispatched) or not isinstance(got.source, jax.Array):
        raise TypeError(f"got must come from cupy_ep.jax.dispatch, got {got!r}")
    routed, handle = Routed.of(buffer, got.handle, True), got.handle.array
    _plan_combine(routed, y, handle, True)
    y, weights = y.reshape(*got.source.shape, y.shape[-1]), got.topk_weights
    if routed.layout == "rank":
        weights = None
    elif weights is None or weights is not _weights_in.get(got.handle):
        y, weights = _weighted(y, weights, got.source), None
    return _combine(routed, y, weights, handle)


def _weighted(y: Any, weights: Any, source: Any) -> Any:
    """For weights that may have been replaced since the dispatch."""
    if (shape := getattr(weights, "shape", None)) != source.shape:
        raise ValueError(f"got.topk_weights must have shape {source.shape}, got {shape}")
    # Unused rows may hold NaN, which must not reach the weights' gradient.
    return (jnp.where(source[..., None] < 0, 0, y) * weights[..., None]).astype(y.dtype)


def _form(routed: Routed) -> ResultFormat:
    return routed.open(None)[1].facts.form


def _plan_dispatch(buffer: str, options: Options, x: Any, ids: Any, weights: Any) -> Plan:
    given = described(x=x, topk_idx=ids, topk_weights=weights)
    return plan_dispatch(given, find(buffer).planner, options)


def _plan_combine(routed: Routed, y: Any, handle: Any, weighted: bool) -> Plan:
    given, planner = described(y=y, handle=handle), find(routed.buffer).planner
    return plan_combine(given, planner, _form(routed), routed.tokens, weighted=weighted)


def _run_dispatch(site: Site, buffer: str, options: Options, *inputs: Any) -> None:
    functional.dispatch(site, buffer, inputs, **options._asdict())


def _run_combine(site: Site, routed: Routed, weighted: bool, y: Any, handle: Any) -> None:
    functional.combine(site, routed, y, handle, weighted)


def _run_combine_backward(site: Site, routed: Routed, weighted: bool, *arrays: Any) -> None:
    of_out, y, handle = arrays
    functional.combine_backward(site, routed, of_out, y, handle, weighted)


def _dispatched(routed: Routed, *inputs: Any) -> dict[str, Any]:
    options = Options(routed.layout, expert_alignment=routed.alignment, capacity=routed.capacity)
    plan = _plan_dispatch(routed.buffer, options, *inputs)
    arrays = call([plan], _run_dispatch, (routed.buffer, options), inputs)
    return {name.removeprefix("out."): array for name, array in arrays.items()}


def _combined(routed: Routed, y: Any, weights: Any, handle: Any) -> Any:
    """`weights` only takes their gradient: their values are in the handle."""
    plan = _plan_combine(routed, y, handle, weighted := weights is not None)
    return call([plan], _run_combine, (routed, weighted), (y, handle))["out"]


def _dispatch_forward(routed: Routed, x: Any, ids: Any, weights: Any) -> tuple[Any, Any]:
    """An input that needs no gradient keeps no handle, and so costs no exchange."""
    arrays = _dispatched(routed, x.value, ids.value, weights and weights.value)
    return arrays, [arrays["handle"] if one and one.perturbed else None for one in (x, weights)]


def _dispatch_backward(routed: Routed, handles: Any, gradients: dict[str, Any]) -> tuple[Any, ...]:
    (for_x, for_weights), of_x, of_weights = handles, None, None
    if for_weights is not None and not isinstance(
        values := gradients["topk_weights"], SymbolicZero
    ):
        given, planner = described(values=values, handle=for_weights), find(routed.buffer).planner
        plan = plan_combine_weights(given, planner, _form(routed), routed.tokens)
        of_weights = call([plan], functional.combine_weights, [routed], (values, for_weights))[
            "out"
        ]
    if for_x is not None and not isinstance(gradients["x"], SymbolicZero):
        of_x = _combined(routed, gradients["x"], None, for_x)
    return of_x, None, of_weights


def _combine_forward(routed: Routed, y: Any, weights: Any, handle: Any) -> tuple[Any, Any]:
    out = _combined(routed, y.value, weights and weights.value, handle.value)
    kept = y.value if weights and weights.perturbed else None
    return out, (handle.value, kept, weights and weights.value)


def _combine_backward(routed: Routed, kept: Any, of_out: Any) -> tuple[Any, ...]:
    if isinstance(of_out, SymbolicZero):
        return None, None, None
    (handle, y, weights), endpoint = kept, find(routed.buffer)
    given, repeats = described(x=of_out, handle=handle), (_form(routed), routed.tokens)
    plans = [back := plan_dispatch(given, endpoint.planner, Options(), repeats)]
    if weighted := weights is not None:
        fields = {"rows": "out.x", "source": "out.source", "weights": "out.topk_weights"}
        rows: dict[str, Description] = {k: back.operands[v].array for k, v in fields.items()}
        plans.append(plan_weigh_gradients(rows | described(y=y), endpoint.gpu.sms))
    arrays = call(plans, _run_combine_backward, (routed, weighted), (of_out, y, handle))
    return arrays["out.x"], arrays.get("of_weights"), None


_dispatch, _combine = map(partial(jax.custom_vjp, nondiff_argnums=(0,)), (_dispatched, _combined))
_dispatch.defvjp(_dispatch_forward, _dispatch_backward, symbolic_zeros=True)
_combine.defvjp(_combine_forward, _combine_backward, symbolic_zeros=True)
