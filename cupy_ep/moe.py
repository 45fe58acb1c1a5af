"""A whole MoE layer in one call."""

from __future__ import annotations

import dataclasses
import zlib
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
from .errors import Error
from .experts import Experts
from .moving import Move
from .placement import Placement, balance
from .plan.checks import check_choice, check_integer
from .plan.experts import EXPERT_ARRAYS
from .plan.moe import DEFAULT_SCRATCH_BYTES, INPUTS, LAYER_ARRAYS, Recipe
from .plan.router import ROUTER_ARRAYS
from .plan.sizes import FP8
from .router import Router
from .runtime.arrays import require_no_grad
from .runtime.dlpack import Fp8Array
from .runtime.libraries import cupy
from .slots import Slots, arrays_of, gathered

_Part = TypeVar("_Part", Router, Experts)


@untraced
class MoE:
    """`moe(x)` routes the tokens, dispatches them, runs the experts and combines their outputs.

    A call counts as some dispatches and combines on the buffer, so all ranks have to make it.

    Args:
        buffer: A `Buffer`, or a `LocalCluster`, with which a call takes and returns lists.
        router: Over all experts. NumPy arrays, here and in the next two, are copied to the GPU.
        experts: All, or those in this rank's slots.
        shared: One expert that every token passes through, on its own rank.
        placement: The expert in each of the buffer's slots. With it, making the layer is
            collective. By default the experts are in order, and spare slots have copies.
        combine_quantize: "fp8" for the experts' outputs to cross the link as e4m3.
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
        placement: Placement | None = None,
        combine_quantize: str | None = None,
        max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    ) -> None:
        endpoints, self._buffer = _endpoints_of(buffer), buffer
        _check_type("router", router, Router)
        _check_type("experts", experts, Experts)
        if shared is not None:
            _check_type("shared", shared, Experts)
        bound = check_integer("max_scratch_bytes", max_scratch_bytes, 0, None)
        check_choice("combine_quantize", combine_quantize, (None, "fp8"))

        gpu, num_experts = endpoints[0].gpu, router.weight.shape[0]
        # Earlier calls may be using a scratch that this layer outgrows.
        gpu.synchronize("making a MoE")
        if placement is not None:
            with _together(buffer, "placing a layer's experts"):
                _check_placement(buffer, placement, num_experts)
                _require_one_reading(buffer, experts, placement)
        with gpu.current():
            self._experts, self._slots = _in_slots(buffer, experts, num_experts, placement)
            self._router, self._shared = _on_gpu(router), shared and _on_gpu(shared)
        slots = self._slots
        parts = self._router, self._experts, self._shared, slots.table, slots.load, slots.number
        self._weights, self._recipe = arrays_and_recipe(*parts, bound, bool(combine_quantize))
        if len(endpoints) > 1 and _count(self._experts) != len(slots.experts):
            raise ValueError(f"experts must be all {num_experts} for a LocalCluster")
        layer, *_ = [admit_layer(endpoint, self._weights, self._recipe) for endpoint in endpoints]
        self.scratch_bytes, self.pieces = layer.scratch_bytes, layer.pieces
        slots.describe(self._experts)
        if self._shared:
            slots.protect(self._shared)
        if any(one is vars(self._experts)[name] for name, one in arrays_of(experts).items()):
            slots.describe(experts)  # They may outlive this layer, in another order.
        self._name = register(self)
        gpu.synchronize("making a MoE")  # So that a call on any stream finds the weights there.

    @classmethod
    def load(
        cls,
        buffer: Buffer | LocalCluster,
        checkpoint: Checkpoint,
        layer: int,
        *,
        placement: Placement | None = None,
        combine_quantize: str | None = None,
        max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    ) -> MoE:
        """Reads a layer's router, its shared experts and this rank's own experts.

        Collective: if one rank fails, all raise.
        """
        first, *_ = _endpoints_of(buffer)
        with _together(buffer, f"loading layer {layer}", is_slow=True):
            _check_type("checkpoint", checkpoint, Checkpoint)
            config, wanted = first.config, checkpoint.config(max_tokens=1)
            has_room = config.num_experts >= wanted.num_experts
            for name in ("num_experts", "top_k", "hidden")[has_room:]:
                if getattr(config, name) != getattr(wanted, name):
                    raise ValueError(
                        f"the buffer's {name} must be the checkpoint's, {getattr(wanted, name)}, "
                        f"got {getattr(config, name)}"
                    )
            if placement is None:
                placement = _plain_placement(first, wanted.num_experts)
            _check_placement(buffer, placement, wanted.num_experts)
            own = placement.experts[_slots_of(buffer)]
            router, experts, shared = checkpoint.read(
                layer, own, dtype=config.dtype, progress=first.rank == 0
            )
            name = f"{layer}, with a router of checksum {_digest(router.weight)}"
            Slots(first.gpu, placement.experts, name).describe(experts := _on_gpu(experts))
            return cls(
                buffer,
                router,
                experts,
                shared,
                combine_quantize=combine_quantize,
                max_scratch_bytes=max_scratch_bytes,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy needs a name of its own."""
        vars(self).update(state, _name=register(self))

    @property
    def router(self) -> Router:
        return self._router

    @property
    def experts(self) -> Experts:
        return self._experts

    @property
    def shared(self) -> Experts | None:
        return self._shared

    @property
    def placement(self) -> Placement:
        return Placement(self._slots.experts, _endpoints_of(self._buffer)[0].geometry.num_ranks)

    def expert_load(self, *, clear: bool = False) -> Any:
        """How often the tokens of all ranks have chosen each expert, as NumPy int64: for `balance`.

        Collective, and waits for the GPU. `clear` starts the count again.
        """
        buffer, slots = self._buffer, self._slots
        _endpoints_of(buffer)[0].gpu.synchronize("expert_load()")
        with _together(buffer, "adding up a layer's load"):
            _require_same(buffer, "layers", {"the layer": slots.layer, "experts": len(slots.load)})
            by_rank = _gather(buffer, "loads", slots.read_load().tolist())
        if clear:
            slots.clear_load()
        return np.sum(by_rank, axis=0, dtype=np.int64)

    def rebalance(self, placement: Placement) -> None:
        """Moves the experts' weights to their new slots, in place. Graphs stay valid.

        Collective, and waits for the GPU. If one rank fails, all raise and nothing has changed.
        """
        buffer, slots = self._buffer, self._slots
        _endpoints_of(buffer)[0].gpu.synchronize("rebalance()")
        with _together(buffer, "rebalancing a layer"):
            _check_placement(buffer, placement, len(slots.load))
            slots.require_no_rival(self._experts)
            own = buffer.buffers[0] if isinstance(buffer, LocalCluster) else buffer
            move = Move(own, self._experts, slots.experts, placement.experts)
            facts = {
                "the present placement": _digest(self.placement.experts),
                "the layer": slots.layer,
            }
            _require_same(buffer, "layers", facts | {"an expert's bytes": move.sizes})
            held = _gather(buffer, "slots", [move.held.start, move.held.stop])
            move.prepare([*starmap(range, held)])
            _gather(buffer, "every rank's go-ahead", None)
            move.exchange()
        move.commit()
        slots.change_to(placement.experts)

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
    table: Any,
    load: Any,
    number: Any = None,
    max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    has_fp8_replies: bool = False,
) -> tuple[list[Any], Recipe]:
    """The arrays are in the order of LAYER_ARRAYS."""
    arrays = [getattr(router, name) for name in ROUTER_ARRAYS]
    arrays += [getattr(part, name, None) for part in (experts, shared) for name in EXPERT_ARRAYS]
    limits = experts.limit, shared.limit if shared else None
    return [*arrays, table, load, number], Recipe(
        router._rule, *limits, max_scratch_bytes, has_fp8_replies
    )


def _endpoints_of(buffer: Any) -> list[Endpoint]:
    if isinstance(buffer, LocalCluster):
        return buffer._endpoints
    _check_type("buffer", buffer, Buffer)
    return [buffer._endpoint]


def _check_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")


def _together(buffer: Any, step: str, is_slow: bool = False) -> Any:
    """A context that all ranks enter. If it raises on one, it does on all."""
    endpoint = _endpoints_of(buffer)[0]
    if group := getattr(buffer, "_group", None):
        return group._together(step, None if is_slow else endpoint.config.timeout)
    return endpoint.gpu.current()


def _gather(buffer: Any, what: str, value: Any) -> list[Any]:
    """Inside `_together`: each process's value."""
    if group := getattr(buffer, "_group", None):
        return group._ranks.gather(f"gathering {what}", value)
    if isinstance(buffer, Buffer) and buffer._endpoint.geometry.num_ranks > 1:
        raise Error("in a LocalCluster, only a MoE on the whole cluster can do this")
    return [value]


def _require_same(buffer: Any, what: str, fields: dict[str, Any]) -> None:
    if group := getattr(buffer, "_group", None):
        group._require_same(what, fields)


def _digest(array: Any) -> str:
    return f"{zlib.crc32(array.tobytes()):08x}"


def _check_placement(buffer: Any, placement: Placement, num_experts: int) -> None:
    _check_type("placement", placement, Placement)
    geometry = _endpoints_of(buffer)[0].geometry
    wanted = num_experts, geometry.num_experts, geometry.num_ranks
    if (placement.num_experts, len(placement.experts), placement.num_ranks) != wanted:
        raise ValueError(
            "placement must have the router's {} experts in the buffer's {} slots on {} ranks, "
            "got {}".format(*wanted, placement)
        )
    facts = {"the checksum of placement.experts": _digest(placement.experts)}
    _require_same(buffer, "placements", facts)


def _count(experts: Experts) -> int | None:
    return next(iter(getattr(experts.down, "shape", ())), None)


def _require_one_reading(buffer: Any, experts: Experts, placement: Placement) -> None:
    own, num_experts = placement.experts[_slots_of(buffer)], placement.num_experts
    if (
        isinstance(buffer, Buffer)
        and _count(experts) == num_experts == len(own)
        and not np.array_equal(placement.experts, np.arange(num_experts))
        and not Slots.of(buffer._endpoint.gpu, experts, num_experts, len(placement.experts))
    ):
        raise ValueError(
            f"experts may be all {num_experts} in order, or those in this rank's {len(own)} slots: "
            "pass all with no placement, and then call rebalance"
        )


def _plain_placement(endpoint: Endpoint, num_experts: int) -> Placement:
    """Each expert stays on the rank that it has with no spare slots, as far as the load allows."""
    geometry = endpoint.geometry
    if (extra := geometry.num_experts - num_experts) < 0:
        raise ValueError(
            f"router.weight must have at most the buffer's {geometry.num_experts} experts, "
            f"got {num_experts}"
        )
    if not extra:
        return Placement(np.arange(num_experts), geometry.num_ranks)
    ranks, node = geometry.num_ranks, geometry.nodes.size
    return balance(np.ones(num_experts), ranks, extra=extra, ranks_per_node=node)


def _slots_of(buffer: Buffer | LocalCluster) -> range:
    """Those that this process serves."""
    if isinstance(buffer, Buffer):
        return buffer.local_experts
    return range(buffer.buffers[0].config.num_experts)


def _in_slots(
    buffer: Buffer | LocalCluster, experts: Experts, num_experts: int, given: Placement | None
) -> tuple[Experts, Slots]:
    """The weights on the GPU, in the order of the slots."""
    endpoint = _endpoints_of(buffer)[0]
    if slots := Slots.of(endpoint.gpu, experts, num_experts, endpoint.config.num_experts):
        if given is not None and not np.array_equal(given.experts, slots.experts):
            raise ValueError("placement must be that of the layer which has these experts, or None")
        return experts, slots
    placement = given or _plain_placement(endpoint, num_experts)
    is_in_order = np.array_equal(placement.experts, np.arange(num_experts))
    if _count(experts) != num_experts:
        if not (given or is_in_order):
            raise ValueError(
                f"experts must be all {num_experts} of the router's, or come with a placement, "
                f"since the buffer has {len(placement.experts)} slots"
            )
    elif isinstance(experts.down, np.ndarray) or not is_in_order:
        experts = gathered(endpoint.gpu, experts, num_experts, placement.experts[_slots_of(buffer)])
    return _on_gpu(experts), Slots(endpoint.gpu, placement.experts)


def _on_gpu(part: _Part) -> _Part:
    def upload(array: Any) -> Any:
        array = np.ascontiguousarray(array)
        return (
            Fp8Array(cupy.asarray(array.view("uint8")))
            if array.dtype == FP8
            else cupy.asarray(array)
        )

    arrays = {name: upload(one) for name, one in vars(part).items() if isinstance(one, np.ndarray)}
    return dataclasses.replace(part, **arrays) if arrays else part
