"""Differentiable dispatch and combine, on PyTorch tensors. Only this module imports PyTorch.

A backward pass dispatches and combines too, so all ranks must run the same backward passes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .buffer import Buffer
from .results import Dispatched
from .runtime.frameworks import Operation

__all__ = ["combine", "dispatch"]

_ARRAYS = ("x", "counts", "offsets", "num_rows", "source", "topk_idx", "topk_weights")


def dispatch(
    buffer: Buffer,
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None = None,
    *,
    layout: str = "expert",
    expert_alignment: int = 1,
    capacity: int | None = None,
    sync: bool = False,
) -> Dispatched:
    """`buffer.dispatch`, with tensors in the result. Gradients flow to `x` and `topk_weights`.

    Rows that hold no token are zero, so that they add nothing to the experts' gradients.
    """
    for name, tensor in (("x", x), ("topk_idx", topk_idx)):
        _require_tensor(name, tensor)
    if topk_weights is not None:
        _require_tensor("topk_weights", topk_weights)
        topk_weights = topk_weights.float()
    options = {"layout": layout, "expert_alignment": expert_alignment, "capacity": capacity}
    got = _receive(buffer, x, topk_idx, topk_weights, sync=sync, **options)
    rows, weights = _Dispatch.apply(x, topk_weights, buffer, got, topk_idx)
    return dataclasses.replace(got, x=rows, topk_weights=weights)


def combine(buffer: Buffer, y: torch.Tensor, got: Dispatched) -> torch.Tensor:
    """`buffer.combine` for a result of this module's `dispatch`.

    Gradients flow to `y` and, where the combine applies them, to the weights.
    """
    _require_tensor("y", y)
    if not isinstance(got, Dispatched) or not isinstance(got.x, torch.Tensor):
        raise TypeError(f"got must come from cupy_ep.torch.dispatch, got {got!r}")
    is_weighted = got.offsets is not None
    return _Combine.apply(y, got.topk_weights if is_weighted else None, buffer, got.handle)


def _require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, got {type(value).__name__}")


def _receive(buffer: Buffer, x: torch.Tensor, *arrays: Any, **options: Any) -> Dispatched:
    operation = Operation(buffer._endpoint.gpu, x)
    with operation.step():
        got = buffer.dispatch(x, *arrays, **options)
    tensors = {name: operation.give(getattr(got, name)) for name in _ARRAYS}
    tensors["x"].masked_fill_(tensors["source"][..., None] < 0, 0)
    return Dispatched(**tensors, handle=got.handle)


def _bring_home(buffer: Buffer, call: Callable[..., Any], rows: torch.Tensor, handle: Any) -> Any:
    operation = Operation(buffer._endpoint.gpu, rows)
    with operation.step():
        return operation.give(call(rows, handle))


def _with_unit_weights(buffer: Buffer, handle: Any, topk_idx: torch.Tensor) -> Any:
    """A handle with which a combine is a plain sum, from a dispatch of a few bytes a token."""
    is_repeat = (topk_idx[:, :, None] == topk_idx[:, None, :]).tril(-1).any(dim=2)
    stub = topk_idx.new_zeros((len(topk_idx), 1), dtype=torch.uint8)
    return _receive(buffer, stub, None, (~is_repeat).float(), scales=stub, handle=handle).handle


class _Dispatch(torch.autograd.Function):  # type: ignore[misc]
    """Ties a dispatch that has been made to its inputs."""

    @staticmethod
    def forward(ctx: Any, x: Any, weights: Any, buffer: Buffer, got: Dispatched, ids: Any) -> Any:
        ctx.buffer, ctx.handle, ctx.is_weighted = buffer, got.handle, got.offsets is not None
        ctx.save_for_backward(ids)
        outputs = got.x, got.topk_weights
        needs = zip(outputs, ctx.needs_input_grad, strict=False)
        ctx.mark_non_differentiable(*(output for output, is_needed in needs if not is_needed))
        return outputs

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, of_rows: torch.Tensor, of_row_weights: torch.Tensor) -> Any:
        buffer, handle, of_x, of_weights = ctx.buffer, ctx.handle, None, None
        if ctx.needs_input_grad[1]:
            of_weights = _bring_home(buffer, buffer.combine_weights, of_row_weights, handle)
        if ctx.needs_input_grad[0]:
            if ctx.is_weighted:
                handle = _with_unit_weights(buffer, handle, *ctx.saved_tensors)
            of_x = _bring_home(buffer, buffer.combine, of_rows, handle)
        return of_x, of_weights, None, None, None


class _Combine(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, weights: Any, buffer: Buffer, handle: Any) -> Any:
        ctx.buffer, ctx.handle, ctx.shape, ctx.is_weighted = (
            buffer,
            handle,
            y.shape,
            weights is not None,
        )
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None)
        return _bring_home(buffer, buffer.combine, y, handle)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, of_out: torch.Tensor) -> Any:
        back, of_weights = _receive(ctx.buffer, of_out, handle=ctx.handle), None
        (y,) = ctx.saved_tensors
        if y is not None:
            products = (back.x.float() * y.reshape(back.x.shape)).sum(dim=-1)
            of_weights = products.masked_fill(back.source < 0, 0)
        of_y = back.x.mul_(back.topk_weights[..., None]) if ctx.is_weighted else back.x
        return of_y.reshape(ctx.shape), of_weights, None, None
