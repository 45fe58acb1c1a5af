"""One JAX primitive for all ops: it has Python enqueue them on XLA's stream, in their order."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import effects
from jax._src.buffer_callback import buffer_callback_p
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import Error, ops

PLATFORM = "cuda"


class Collective(effects.Effect):  # type: ignore[misc]
    """JAX chains ordered effects with tokens, so XLA can neither drop nor reorder their calls."""

    def __repr__(self) -> str:  # JAX's refusal of several devices quotes it.
        return "cupy_ep's calls, which need a process and a jit of their own for each GPU"


_COLLECTIVE = Collective()
for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(Collective)


class Work(NamedTuple):
    op: Any
    results: tuple[tuple[tuple[int, ...], str], ...]
    are_given: tuple[bool, ...]  # Which of the op's arrays are not None.


def require_arrays(optional: dict[str, Any] | None = None, **arrays: Any) -> None:
    arrays |= {name: array for name, array in (optional or {}).items() if array is not None}
    for name, array in arrays.items():
        if not isinstance(array, jax.Array | np.ndarray):
            raise TypeError(f"{name} must be a JAX array, got {type(array).__name__}")


def call(op: Any, *arrays: Any) -> dict[str, Any]:
    """The op's results, by name. Its arguments are checked now, and not when it runs."""
    new = op.results(*(None if one is None else jax.typeof(one) for one in arrays))
    work = Work(op, (*new.values(),), tuple(one is not None for one in arrays))
    results = _primitive.bind(*(one for one in arrays if one is not None), work=work)
    return dict(zip(new, results, strict=True))


def stream_of(context: Any) -> int:
    return context.stream


def _enqueue(work: Work, context: Any, results: Sequence[Any], *inputs: Any) -> None:
    """The first of the results and of the inputs is a token."""
    new, given = iter(results[1:]), iter(inputs[1:])
    site = ops.Site(lambda *_: next(new), stream_of(context), is_compiled=True)
    work.op.run(site, *(next(given) if is_given else None for is_given in work.are_given))


def _types(*inputs: Any, work: Work) -> tuple[list[Any], set[Any]]:
    return [jax.core.ShapedArray(*spec) for spec in work.results], {_COLLECTIVE}


def _lower(context: Any, *inputs: Any, work: Work) -> Any:
    if [*context.module_context.platforms] != [PLATFORM]:
        raise Error(f"cupy_ep.jax needs JAX on a GPU, got {[*context.module_context.platforms]}")
    token = jax.typeof(jax.lax.create_token())

    def callback(before: Any, *arrays: Any) -> Any:
        # Without the barriers XLA fuses the call with a slice beside it, and in doing so repeats
        # the call, or aborts at the token.
        arrays = before, *jax.lax.optimization_barrier(arrays)
        # The public buffer_callback cannot return a token.
        after, *results = buffer_callback_p.bind(
            *arrays,
            callback=partial(_enqueue, work),
            result_avals=(token, *context.avals_out),
            in_tree=jax.tree.structure((arrays, {})),
            out_tree=jax.tree.structure([token, *context.avals_out]),
            vmap_method=None,
            has_side_effect=True,
            input_output_aliases=(),
            command_buffer_compatible=False,
        )
        return after, *jax.lax.optimization_barrier(results)

    inner = context.replace(
        avals_in=(token, *context.avals_in), avals_out=(token, *context.avals_out), tokens_out=None
    )
    after, *results = mlir.lower_fun(callback)(inner, context.tokens_in.get(_COLLECTIVE), *inputs)
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_COLLECTIVE: after})))
    return results


@partial(jax.jit, static_argnames="work")
def _jitted(*inputs: Any, work: Work) -> Any:
    return _primitive.bind(*inputs, work=work)


def _eagerly(*inputs: Any, work: Work) -> Any:
    with jax.disable_jit(False):
        return _jitted(*inputs, work=work)


def _refuse(reason: str, *arguments: Any, **parameters: Any) -> Any:
    raise Error(reason)


_primitive = Primitive("cupy_ep")
_primitive.multiple_results = True
_primitive.def_impl(_eagerly)
_primitive.def_effectful_abstract_eval(_types)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = partial(
    _refuse, "cupy_ep's calls cannot be under vmap: reshape the batch into more tokens, or use scan"
)
ad.primitive_jvps[_primitive] = partial(
    _refuse,
    "Router and MoE have no gradients, and cupy_ep.jax has none of the second order: "
    "differentiate once through cupy_ep.jax.dispatch and combine, or use stop_gradient",
)
