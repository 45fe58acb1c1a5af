"""A whole MoE layer in one call."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from itertools import starmap
from typing import Any, TypeVar

import numpy as np

from .buffer import Buffer
from .calls.call import Allocator
from .calls.endpoint import Endpoint
from .calls.moe import MoeCall, admit_layer
from .checkpoint import Checkpoint
from .cluster import LocalCluster
from .compilers import adapter_for, register, untraced
from .experts import Experts
from .plan.checks import check_integer
from .plan.experts import EXPERT_ARRAYS
from .plan.moe import DEFAULT_SCRATCH_BYTES, INPUTS, LAYER_ARRAYS, Recipe
from .plan.router import ROUTER_ARRAYS
from .plan.sizes import FP8
from .router import Router
from .runtime.arrays import require_no_grad
from .runtime.dlpack import Fp8Array
from .runtime.libraries import cupy

_Part = TypeVar("_Part", Router, Experts)


@untraced
class MoE:
    """`moe(x)` routes the tokens, dispatches them, runs the experts and combines their outputs.

    A call counts as some dispatches and combines on the buffer, so all ranks have to make it.

    Args:
        buffer: A `Buffer`, or a `LocalCluster`, with which a call takes and returns lists.
        router: Over all experts. NumPy arrays, here and in the next two, are copied to the GPU.
        experts: This rank's, or all.
        shared: One expert that every token passes through, on its own rank.
        max_scratch_bytes: A bound on the scratch that the buffer's layers share. The same on all
            ranks.

    Attributes:
        scratch_bytes: What this layer needs of that scratch.
        pieces: The exchanges that a call is cut into, whatever its number of tokens.
    """

    def __init__(
        self,
        buffer: Buffer | LocalCluster,
        router: Router,
        experts: Experts,
        shared: Experts | None = None,
        *,
        max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    ) -> None:
        endpoints, self._buffer = _endpoints_of(buffer), buffer
        _check_type("router", router, Router)
        _check_type("experts", experts, Experts)
        if shared is not None:
            _check_type("shared", shared, Experts)
        bound = check_integer("max_scratch_bytes", max_scratch_bytes, 0, None)

        gpu = endpoints[0].gpu
        if isinstance(buffer, Buffer):
            experts = _only_local(experts, buffer)
        # Earlier calls may be using a scratch that this layer outgrows.
        gpu.synchronize("making a MoE")
        with gpu.current():
            self._router, self._experts = _on_gpu(router), _on_gpu(experts)
            self._shared = shared and _on_gpu(shared)
        self._weights, self._recipe = arrays_and_recipe(
            self._router, self._experts, self._shared, bound
        )
        if len(endpoints) > 1 and getattr(experts.down, "shape", ())[:1] != (
            endpoints[0].config.num_experts,
        ):
            raise ValueError(
                f"experts must be all {endpoints[0].config.num_experts} for a LocalCluster"
            )
        layer, *_ = [admit_layer(endpoint, self._weights, self._recipe) for endpoint in endpoints]
        self.scratch_bytes, self.pieces = layer.scratch_bytes, layer.pieces
        self._name = register(self)
        gpu.synchronize("making a MoE")  # So that a call on any stream finds the weights there.

    @classmethod
    def load(
        cls,
        buffer: Buffer | LocalCluster,
        checkpoint: Checkpoint,
        layer: int,
        *,
        max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    ) -> MoE:
        """Reads a layer's router, its shared experts and this rank's own experts.

        Collective: if one rank fails, all raise.
        """
        first, *others = _endpoints_of(buffer)
        group, config = getattr(buffer, "_group", None), first.config
        step = (
            group._together(f"loading layer {layer}", None) if group else contextlib.nullcontext()
        )
        with step, first.gpu.current():
            _check_type("checkpoint", checkpoint, Checkpoint)
            wanted = checkpoint.config(max_tokens=1)
            for name in ("num_experts", "top_k", "hidden"):
                if getattr(config, name) != getattr(wanted, name):
                    raise ValueError(
                        f"the buffer's {name} must be the checkpoint's, {getattr(wanted, name)}, "
                        f"got {getattr(config, name)}"
                    )
            own = None if others else first.geometry.local_experts(first.rank)
            parts = checkpoint.read(layer, own, dtype=config.dtype, progress=first.rank == 0)
            moe = cls(buffer, *parts, max_scratch_bytes=max_scratch_bytes)
            # Calls sign with it, so that ranks which are a layer apart are told.
            moe._weights[-1] = cupy.asarray(np.array([layer], np.int32))
            first.gpu.synchronize("loading a layer")
            return moe

    @property
    def router(self) -> Router:
        return self._router

    @property
    def experts(self) -> Experts:
        return self._experts

    @property
    def shared(self) -> Experts | None:
        return self._shared

    def __call__(
        self,
        x: Any,
        topk_idx: Any = None,
        topk_weights: Any = None,
        *,
        num_tokens: Any = None,
        out: Any = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> Any:
        """The layer's output, [T, hidden].

        Args:
            x: [T, hidden] in the buffer's dtype, with T at most `max_tokens`.
            topk_idx: [T, top_k] expert ids as for `dispatch`, in place of the router's.
            topk_weights: [T, top_k] float32 to go with them; ones by default.
            num_tokens: An int32 on the GPU: only so many rows are tokens, and the others get zeros.
            out: [T, hidden] to write into.
            allocator: Makes `out` if that is None, from a shape and a dtype's name.
            stream: By default the current stream of the framework that owns `x`.
        """
        inputs = x, topk_idx, topk_weights, num_tokens
        is_plain = out is None and allocator is None and stream is None
        if is_plain and isinstance(self._buffer, Buffer) and (adapter := adapter_for(*inputs)):
            require_no_grad("a MoE", (*INPUTS, *LAYER_ARRAYS), (*inputs, *self._weights))
            return adapter.moe(self, inputs)
        return self._run(inputs, self._weights, out, allocator, stream)

    @untraced
    def _run(
        self,
        inputs: Sequence[Any],
        weights: Sequence[Any],
        out: Any,
        allocator: Allocator | None,
        stream: Any,
    ) -> Any:
        def arguments(*own: Any) -> tuple[Any, ...]:
            require_no_grad("a MoE", INPUTS, own[:-1])
            return own[:-1], weights, self._recipe, own[-1], allocator

        buffer = self._buffer
        require_no_grad("a MoE", LAYER_ARRAYS, weights)
        if isinstance(buffer, Buffer):
            return buffer._call("cupy_ep.moe", MoeCall, arguments(*inputs, out), stream, inputs[0])
        by_rank = buffer._by_rank(**dict(zip(INPUTS, inputs, strict=True)), out=out)
        return buffer._call(
            "cupy_ep.moe", MoeCall, [*starmap(arguments, by_rank)], stream, inputs[0]
        )


def arrays_and_recipe(
    router: Router,
    experts: Experts,
    shared: Experts | None,
    max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> tuple[list[Any], Recipe]:
    """The arrays are in the order of LAYER_ARRAYS, with no number."""
    arrays = [getattr(router, name) for name in ROUTER_ARRAYS]
    arrays += [getattr(part, name, None) for part in (experts, shared) for name in EXPERT_ARRAYS]
    limits = experts.limit, shared.limit if shared else None
    return [*arrays, None], Recipe(router._rule, *limits, max_scratch_bytes)


def _endpoints_of(buffer: Any) -> list[Endpoint]:
    if isinstance(buffer, LocalCluster):
        return buffer._endpoints
    _check_type("buffer", buffer, Buffer)
    return [buffer._endpoint]


def _check_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")


def _only_local(experts: Experts, buffer: Buffer) -> Experts:
    """So that no other rank's are copied to the GPU."""
    arrays = {name: one for name in EXPERT_ARRAYS if (one := getattr(experts, name)) is not None}
    every, own = (buffer.config.num_experts,), buffer.local_experts
    if not all(isinstance(one, np.ndarray) and one.shape[:1] == every for one in arrays.values()):
        return experts
    return dataclasses.replace(experts, **{k: v[own.start : own.stop] for k, v in arrays.items()})


def _on_gpu(part: _Part) -> _Part:
    def upload(array: Any) -> Any:
        array = np.ascontiguousarray(array)
        return (
            Fp8Array(cupy.asarray(array.view("uint8")))
            if array.dtype == FP8
            else cupy.asarray(array)
        )

    arrays = {name: upload(one) for name, one in vars(part).items() if isinstance(one, np.ndarray)}
    return dataclasses.replace(part, **arrays)
