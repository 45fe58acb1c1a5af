"""The custom ops `torch.ops.cupy_ep.*`, with their fake implementations and their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import Error, ops
from . import ordering

_library = torch.library.Library("cupy_ep", "DEF")
# A handle's array, then the fields of an ops.Routing.
_HANDLE = "Tensor handle, str buffer, str layout, int alignment, SymInt capacity, SymInt tokens"


def _op(schema: str, *, is_collective: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """The function takes a Site first. The op takes `is_compiled` last instead."""

    def define(function: Callable[..., Any]) -> Any:
        def run(*arguments: Any) -> Any:
            like, (*given, is_compiled) = arguments[0], arguments
            if not is_compiled:
                return function(ops.Site(partial(_empty, like)), *given)
            # A compiled graph plans its own memory, and its CUDA graphs refuse tensors that others
            # hold or allocate.
            stream = torch.cuda.current_stream(like.device) if like.is_cuda else None
            site = ops.Site(partial(_empty, like), stream, is_compiled)
            return function(site, *map(_contiguous, given))

        parameters, results = schema.split(" -> ")
        name = _library.define(
            f"{function.__name__}({parameters}, bool is_compiled) -> {results}",
            tags=torch.Tag.pt2_compliant_tag,
        )
        _library.impl(name, torch.compiler.disable(run), "CompositeExplicitAutograd")
        op = getattr(torch.ops.cupy_ep, name).default
        if is_collective:
            ordering.declare_collective(op)
        return op

    return define


def _contiguous(argument: Any) -> Any:
    # tree_map_only would add a quarter to a call's cost on the host.
    if isinstance(argument, list):
        return [*map(_contiguous, argument)]
    return argument.contiguous() if isinstance(argument, torch.Tensor) else argument


def _empty(like: torch.Tensor, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    # PyTorch parses a shape faster when it is spread out.
    return like.new_empty(*shape, dtype=getattr(torch, dtype))


def result_fields(layout: str) -> tuple[str, ...]:
    own = "topk_idx" if layout == "rank" else "offsets"
    return "x", "topk_weights", own, "counts", "num_rows", "source", "source_counts", "handle"


@_op(
    "Tensor x, Tensor topk_idx, Tensor? topk_weights, str buffer, str layout, int alignment, "
    f"SymInt? capacity, str? quantize, bool sync -> ({', '.join(['Tensor'] * 8)})"
)
def dispatch(site: ops.Site, x: Any, ids: Any, weights: Any, *constants: Any) -> Any:
    arrays = (op := ops.Dispatch(*constants)).run(site, x, ids, weights)
    return tuple(arrays[field] for field in result_fields(op.layout))


@_op(f"Tensor y, Tensor? weights, {_HANDLE} -> Tensor")
def combine(site: ops.Site, y: Any, weights: Any, handle: Any, *routing: Any) -> Any:
    return ops.Combine(ops.Routing(*routing)).run(site, y, weights, handle)["out"]


@_op(f"Tensor values, {_HANDLE} -> Tensor")
def combine_weights(site: ops.Site, values: Any, handle: Any, *routing: Any) -> Any:
    return ops.CombineWeights(ops.Routing(*routing)).run(site, values, handle)["out"]


@_op(f"Tensor of_out, Tensor? y, Tensor? weights, {_HANDLE} -> (Tensor, Tensor)")
def combine_backward(
    site: ops.Site, of_out: Any, y: Any, weights: Any, handle: Any, *routing: Any
) -> Any:
    gradients = ops.CombineBackward(ops.Routing(*routing)).run(site, of_out, y, weights, handle)
    of_weights = _empty(of_out, (0,), "float32") if y is None else gradients["of_weights"]
    return gradients["of_y"], of_weights


@_op(
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? logit_bias, str router, int top_k, "
    "str scoring, int num_groups, int top_groups, bool normalize, float scale -> (Tensor, Tensor)",
    is_collective=False,
)
def route(site: ops.Site, x: Any, weight: Any, bias: Any, logit_bias: Any, *rest: Any) -> Any:
    return tuple(ops.Route(rest[0], rest[1:]).run(site, x, weight, bias, logit_bias).values())


@_op(
    "Tensor x, Tensor? topk_idx, Tensor? topk_weights, Tensor? num_tokens, Tensor?[] weights, "
    "str layer -> Tensor"
)
def moe(site: ops.Site, *arguments: Any) -> Any:
    *inputs, weights, layer = arguments
    return ops.Layer(layer).run(site, *inputs, *weights)["out"]


def _fake(op: Any) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> None:
        def fake(*arguments: Any) -> Any:
            ordering.prepare_inductor()
            ordering.forbid_recomputing()
            return function(*arguments)

        torch.library.register_fake(op, fake, lib=_library)

    return register


@_fake(dispatch)
def _(x: Any, ids: Any, weights: Any, buffer: str, *options: Any) -> Any:
    layout, alignment, capacity, *rest, _ = options
    capacity = None if capacity is None else int(capacity)
    results = ops.Dispatch(buffer, layout, alignment, capacity, *rest).results()
    return tuple(_empty(x, *results[field]) for field in result_fields(layout))


@_fake(combine)
def _(y: Any, weights: Any, handle: Any, *constants: Any) -> Any:
    return y.new_empty(ops.Routing(*constants[:-1]).tokens, y.shape[-1])


@_fake(combine_weights)
def _(values: Any, handle: Any, *constants: Any) -> Any:
    routing = ops.Routing(*constants[:-1])
    return values.new_empty(routing.tokens, routing.buffer.config.top_k)


@_fake(combine_backward)
def _(of_out: Any, y: Any, weights: Any, handle: Any, *constants: Any) -> Any:
    shape = ops.Routing(*constants[:-1]).shape
    of_weights = _empty(of_out, (0,) if y is None else shape, "float32")
    return of_out.new_empty(*shape, of_out.shape[-1]), of_weights


@_fake(route)
def _(x: Any, weight: Any, bias: Any, logit_bias: Any, router: str, top_k: int, *_: Any) -> Any:
    return tuple(_empty(x, (x.shape[0], top_k), dtype) for dtype in ("int32", "float32"))


@_fake(moe)
def _(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape)


def _expect_backward(ctx: Any) -> None:
    ctx.buffer = ctx.routing.buffer  # The program may drop its own before the backward pass.
    if ctx.is_compiled:
        ordering.require_no_memory_budget()


def _after_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, _, weights, *constants, ctx.is_compiled = inputs
    rows, row_weights, *_, source, _, handle = output
    ctx.routing = ops.Dispatch(*constants).routing(x, source)
    _expect_backward(ctx)
    ctx.save_for_backward(handle)
    pairs = (x, rows), (weights, row_weights)
    ctx.mark_non_differentiable(*(b for a, b in pairs if a is None or not a.requires_grad))


def _dispatch_gradients(ctx: Any, of_rows: Any, of_row_weights: Any, *_: Any) -> tuple[Any, ...]:
    rest, of_x, of_weights = (*ctx.saved_tensors, *ctx.routing, ctx.is_compiled), None, None
    if ctx.needs_input_grad[2]:
        of_weights = combine_weights(of_row_weights, *rest)
    if ctx.needs_input_grad[0]:
        of_x = combine(of_rows, None, *rest)
    return of_x, None, of_weights, *[None] * (len(ctx.needs_input_grad) - 3)


def _after_combine(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    y, weights, handle, *routing, ctx.is_compiled = inputs
    ctx.routing, ctx.shape = ops.Routing(*routing), y.shape
    _expect_backward(ctx)
    ctx.save_for_backward(
        y if weights is not None and weights.requires_grad else None, weights, handle
    )


def _combine_gradients(ctx: Any, of_out: Any) -> tuple[Any, ...]:
    y, weights, handle = ctx.saved_tensors
    y = None if y is None else y.reshape(*ctx.routing.shape, y.shape[-1])
    of_y, of_weights = combine_backward(of_out, y, weights, handle, *ctx.routing, ctx.is_compiled)
    gradients = of_y.reshape(ctx.shape), None if y is None else of_weights
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 2)


def _refuse_second_order(ctx: Any, *gradients: Any) -> Any:
    raise Error("cupy_ep.torch has no second-order gradients through dispatch and combine")


_register_autograd = partial(torch.library.register_autograd, lib=_library)
_register_autograd(dispatch, _dispatch_gradients, setup_context=_after_dispatch)
_register_autograd(combine, _combine_gradients, setup_context=_after_combine)
_register_autograd(combine_weights, _refuse_second_order)
_register_autograd(combine_backward, _refuse_second_order)
