"""Differentiable dispatch and combine on PyTorch tensors, eagerly and under torch.compile.

A backward pass dispatches and combines too, so all ranks must run the same backward passes.
"""

from typing import Any

import cupy
import torch
from torch.autograd import forward_ad

from .. import Buffer, Dispatched, Error, ops
from . import library

__all__ = ["combine", "dispatch"]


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
    quantize: str | None = None,
) -> Dispatched:
    """`buffer.dispatch`, with tensors in the result. Gradients flow to `x` and `topk_weights`.

    Rows that hold no token are zero, so that they add nothing to the experts' gradients. With
    `quantize="fp8"` the rows cross the link as FP8 and arrive in the buffer's dtype again, and
    their gradient passes straight through.
    """
    op = ops.Dispatch.of(buffer, layout, expert_alignment, capacity, quantize, sync)
    _require_tensor("x", x)
    _require_tensor("topk_idx", topk_idx)
    if topk_weights is not None:
        _require_tensor("topk_weights", topk_weights)
        topk_weights = _converted("topk_weights", topk_weights, torch.float32)
    inputs = _autocast("x", x, buffer), topk_idx, topk_weights
    constants = op.buffer_name, op.layout, op.alignment, op.capacity, op.quantize, op.sync
    send = _dispatch_outside_the_graph if op.sync else library.dispatch
    outputs = send(*inputs, *constants, torch.compiler.is_compiling() and not op.sync)
    arrays = dict(zip(library.result_fields(op.layout), outputs, strict=True))
    arrays["handle"] = op.routing(x, arrays["source"]).handle(buffer, arrays["handle"])
    return Dispatched(**arrays)


def combine(buffer: Buffer, y: torch.Tensor, got: Dispatched) -> torch.Tensor:
    """`buffer.combine` for a result of this module's `dispatch`.

    Gradients flow to `y` and, where the combine applies them, to `got.topk_weights`.
    """
    is_compiled = torch.compiler.is_compiling()
    _require_tensor("y", y)
    if not isinstance(got, Dispatched) or not isinstance(got.x, torch.Tensor):
        raise TypeError(f"got must come from cupy_ep.torch.dispatch, got {got!r}")
    routing, handle = ops.Routing.of(buffer, got.handle), got.handle.array
    weights = None
    if got.offsets is not None:
        _require_tensor("got.topk_weights", weights := got.topk_weights)
        if weights.shape != got.source.shape:
            raise ValueError(
                f"got.topk_weights must have shape {[*got.source.shape]}, got {[*weights.shape]}"
            )
        weights = _converted("got.topk_weights", weights, torch.float32)
    handle = handle if isinstance(handle, torch.Tensor) else torch.from_dlpack(handle)
    return library.combine(_autocast("y", y, buffer), weights, handle, *routing, is_compiled)


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="sync=True waits for the GPU: to keep one graph, pass capacity= or nothing"
)
def _dispatch_outside_the_graph(*arguments: Any) -> Any:
    return library.dispatch(*arguments)


def _autocast(name: str, rows: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    if not (torch.is_autocast_enabled(rows.device.type) and rows.is_floating_point()):
        return rows
    return _converted(name, rows, getattr(torch, buffer.config.dtype))


def _converted(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype:
        return tensor
    if not torch.compiler.is_compiling():
        _require_torch_is_captured_too(tensor, f"converting {name} to {dtype}")
    return tensor.to(dtype)


def _require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, got {type(value).__name__}")
    # A custom op would drop the tangent without a word.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        raise Error(f"{name} has a tangent, but cupy_ep.torch has no forward-mode gradients")


def _require_torch_is_captured_too(like: torch.Tensor, step: str) -> None:
    if (
        like.is_cuda
        and cupy.cuda.get_current_stream(like.get_device()).is_capturing()
        and not torch.cuda.is_current_stream_capturing()
    ):
        raise Error(
            f"{step} is PyTorch's work, which CuPy's capture would lack: use torch.cuda.graph"
        )
