"""Differentiable dispatch and combine, on PyTorch tensors. Only this module imports PyTorch.

A backward pass dispatches and combines too, so all ranks must run the same backward passes.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import cupy
import torch

from . import Buffer, Dispatched, Error, Handle

__all__ = ["combine", "dispatch"]

# For each handle, the tensor that shows the weights which it holds, and that tensor's version.
_weights_in: weakref.WeakKeyDictionary[Handle, tuple[Any, int]] = weakref.WeakKeyDictionary()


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
    _require_tensor("x", x)
    _require_tensor("topk_idx", topk_idx)
    if topk_weights is not None:
        _require_tensor("topk_weights", topk_weights)
        if topk_weights.dtype != torch.float32:
            _require_torch_is_captured_too(x, "converting topk_weights to float32")
            topk_weights = topk_weights.float()
    got = buffer.dispatch(
        x,
        topk_idx,
        topk_weights,
        layout=layout,
        expert_alignment=expert_alignment,
        capacity=capacity,
        sync=sync,
        zero_unused=True,
        allocator=_allocator(x),
    )
    if _needs_grad(x, topk_weights):
        # It returns the tensors of `got` themselves, which now have a history.
        _Dispatch.apply(x, topk_weights, buffer, got)
    elif torch.is_inference_mode_enabled():
        got = _with_versioned_weights(got)
    _weights_in[got.handle] = weakref.ref(got.topk_weights), got.topk_weights._version
    return got


def combine(buffer: Buffer, y: torch.Tensor, got: Dispatched) -> torch.Tensor:
    """`buffer.combine` for a result of this module's `dispatch`.

    Gradients flow to `y` and, where the combine applies them, to `got.topk_weights`.
    """
    _require_tensor("y", y)
    if not isinstance(got, Dispatched) or not isinstance(got.x, torch.Tensor):
        raise TypeError(f"got must come from cupy_ep.torch.dispatch, got {got!r}")
    weights = None if got.offsets is None else got.topk_weights
    if got.offsets is not None and not _are_the_handles(weights, got.handle):
        y, weights = _weighted(y, got), None
    if _needs_grad(y, weights):
        return _Combine.apply(y, weights, buffer, got.handle)
    return buffer.combine(y, got.handle, weighted=weights is not None, allocator=_allocator(y))


def _require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, got {type(value).__name__}")


def _require_torch_is_captured_too(like: torch.Tensor, step: str) -> None:
    if (
        like.is_cuda
        and cupy.cuda.get_current_stream(like.get_device()).is_capturing()
        and not torch.cuda.is_current_stream_capturing()
    ):
        raise Error(
            f"{step} is PyTorch's work, which CuPy's capture would lack: use torch.cuda.graph"
        )


def _needs_grad(rows: torch.Tensor, weights: torch.Tensor | None) -> bool:
    is_wanted = rows.requires_grad or (weights is not None and weights.requires_grad)
    return is_wanted and torch.is_grad_enabled()


def _allocator(like: torch.Tensor) -> Callable[[tuple[int, ...], str], torch.Tensor]:
    # PyTorch parses a shape faster when it is spread out.
    return lambda shape, dtype: like.new_empty(*shape, dtype=getattr(torch, dtype))


def _with_versioned_weights(got: Dispatched) -> Dispatched:
    """A tensor that is made in inference mode does not count the changes to it."""
    weights = got.topk_weights
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=weights.dtype, device=weights.device)
        alias.set_(weights.untyped_storage(), 0, weights.shape)
    return dataclasses.replace(got, topk_weights=alias)


def _are_the_handles(weights: Any, handle: Handle) -> bool:
    original, version = _weights_in.get(handle, (None, None))
    return original is not None and original() is weights and weights._version == version


def _weighted(y: torch.Tensor, got: Dispatched) -> torch.Tensor:
    """For weights that the caller has replaced or changed since the dispatch."""
    weights = got.topk_weights
    _require_tensor("got.topk_weights", weights)
    if weights.shape != got.source.shape:
        raise ValueError(
            f"got.topk_weights must have shape {list(got.source.shape)}, got {list(weights.shape)}"
        )
    if y.shape[:-1] not in (weights.shape, (weights.numel(),)):
        raise ValueError(
            f"y must have a row for each of {list(weights.shape)}, got {list(y.shape)}"
        )
    _require_torch_is_captured_too(y, "applying changed topk_weights")
    # Unused rows may hold NaN, which must not reach the weights' gradient.
    by_row = (*y.shape[:-1], 1)
    rows = y.masked_fill(got.source.reshape(by_row) < 0, 0)
    return (rows * weights.reshape(by_row)).to(y.dtype)


class _Dispatch(torch.autograd.Function):  # type: ignore[misc]
    """Ties a dispatch that has been made to its inputs."""

    @staticmethod
    def forward(ctx: Any, x: Any, weights: Any, buffer: Buffer, got: Dispatched) -> Any:
        ctx.buffer, ctx.handle = buffer, got.handle
        outputs = got.x, got.topk_weights
        needs = zip(outputs, ctx.needs_input_grad, strict=False)
        ctx.mark_non_differentiable(*(output for output, is_needed in needs if not is_needed))
        return outputs

    @staticmethod
    def backward(ctx: Any, of_rows: torch.Tensor, of_row_weights: torch.Tensor) -> Any:
        buffer, handle, allocator = ctx.buffer, ctx.handle, _allocator(of_rows)
        of_x = of_weights = None
        if ctx.needs_input_grad[1]:
            of_weights = buffer.combine_weights(of_row_weights, handle, allocator=allocator)
        if ctx.needs_input_grad[0]:
            of_x = buffer.combine(of_rows, handle, weighted=False, allocator=allocator)
        return _first_order(of_x, of_rows), _first_order(of_weights, of_row_weights), None, None


class _Combine(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, weights: Any, buffer: Buffer, handle: Handle) -> Any:
        ctx.buffer, ctx.handle, ctx.shape, ctx.weights = buffer, handle, y.shape, weights
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None)
        return buffer.combine(y, handle, weighted=weights is not None, allocator=_allocator(y))

    @staticmethod
    def backward(ctx: Any, of_out: torch.Tensor) -> Any:
        (y,), of_weights, allocator = ctx.saved_tensors, None, _allocator(of_out)
        with torch.no_grad():
            back = ctx.buffer.dispatch(
                of_out, handle=ctx.handle, zero_unused=True, allocator=allocator
            )
            if y is not None:
                products = (back.x.float() * y.reshape(back.x.shape)).sum(dim=-1)
                of_weights = products.masked_fill(back.source < 0, 0)
            if ctx.weights is not None:
                back.x.mul_(back.topk_weights[..., None])
        of_y = _first_order(back.x.reshape(ctx.shape), of_out, ctx.weights)
        return of_y, _first_order(of_weights, of_out, y), None, None


def _first_order(gradient: Any, *factors: Any) -> Any:
    """With `create_graph=True`, a gradient that raises if it is differentiated in turn.

    PyTorch's once_differentiable looks at the incoming gradient alone, and not at saved `factors`.
    """
    if gradient is None or not torch.is_grad_enabled():
        return gradient
    return _NoSecondOrder.apply([gradient], *factors)


class _NoSecondOrder(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, gradient: list[torch.Tensor], *factors: Any) -> torch.Tensor:
        return gradient[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise Error("cupy_ep.torch has no second-order gradients through dispatch and combine")
