"""A whole MoE layer in one call."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import starmap
from typing import Any

import numpy as np

from .buffer import Buffer
from .calls.call import Allocator
from .calls.moe import MoeCall, admit_layer
from .checkpoint import Checkpoint
from .cluster import LocalCluster
from .compilers import adapter_for, register, untraced
from .experts import Experts
from .moving import Move
from .placement import Placement
from .placing import (
    check_placement,
    checksum,
    count_of,
    default_placement,
    in_slots,
    name_of_layer,
    on_gpu,
    require_known_order,
)
from .plan.checks import check_choice, check_integer, check_type
from .plan.experts import EXPERT_ARRAYS
from .plan.moe import DEFAULT_SCRATCH_BYTES, INPUTS, LAYER_ARRAYS, Recipe
from .plan.router import ROUTER_ARRAYS
from .ranks import Ranks
from .router import Router
from .runtime.arrays import require_no_grad
from .slots import Slots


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
        ranks, self._buffer = Ranks(buffer), buffer
        check_type("router", router, Router)
        check_type("experts", experts, Experts)
        if shared is not None:
            check_type("shared", shared, Experts)
        bound = check_integer("max_scratch_bytes", max_scratch_bytes, 0, None)
        check_choice("combine_quantize", combine_quantize, (None, "fp8"))

        # Earlier calls may be using a scratch that this layer outgrows.
        ranks.gpu.synchronize("making a MoE")
        with nullcontext() if placement is None else ranks.together("placing a layer's experts"):
            self._build(ranks, router, experts, shared, placement, bound, bool(combine_quantize))
        self._name = register(self)
        # So that a call on any stream finds the weights there.
        ranks.gpu.synchronize("making a MoE")

    def _build(
        self,
        ranks: Ranks,
        router: Router,
        experts: Experts,
        shared: Experts | None,
        placement: Placement | None,
        max_scratch_bytes: int,
        has_fp8_replies: bool,
    ) -> None:
        num_experts = router.weight.shape[0]
        with ranks.gpu.current():
            if placement is not None:
                check_placement(ranks, placement, num_experts)
                require_known_order(ranks, experts, placement)
            self._experts, self._slots = in_slots(ranks, experts, num_experts, placement)
            self._router, self._shared = on_gpu(router), shared and on_gpu(shared)
        slots = self._slots
        parts = self._router, self._experts, self._shared, slots.table, slots.load, slots.signature
        self._weights, self._recipe = arrays_and_recipe(*parts, max_scratch_bytes, has_fp8_replies)
        if len(ranks.endpoints) > 1 and count_of(self._experts) not in (None, len(slots.experts)):
            raise ValueError(f"experts must be all {num_experts} for a LocalCluster")
        layer, *_ = [admit_layer(one, self._weights, self._recipe) for one in ranks.endpoints]
        self.scratch_bytes, self.pieces = layer.scratch_bytes, layer.pieces
        if self._shared:
            slots.protect(self._shared)
        self._owners = slots.use(self._experts), self._shared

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
        ranks = Ranks(buffer)
        with ranks.together(f"loading layer {layer}", is_slow=True):
            check_type("checkpoint", checkpoint, Checkpoint)
            config, wanted = ranks.first.config, checkpoint.config(max_tokens=1)
            has_spare_slots = config.num_experts > wanted.num_experts
            for name in (
                ("top_k", "hidden") if has_spare_slots else ("num_experts", "top_k", "hidden")
            ):
                if getattr(config, name) != getattr(wanted, name):
                    raise ValueError(
                        f"the buffer's {name} must be the checkpoint's, {getattr(wanted, name)}, "
                        f"got {getattr(config, name)}"
                    )
            if placement is None:
                placement = default_placement(ranks.geometry, wanted.num_experts)
            check_placement(ranks, placement, wanted.num_experts)
            own = placement.experts[ranks.own_slots]
            router, experts, shared = checkpoint.read(
                layer, own, dtype=config.dtype, progress=ranks.first.rank == 0
            )
            name = name_of_layer(layer, router, shared)
            ranks.require_same("checkpoints", {"the layer": name})
            experts = on_gpu(experts)
            # The constructor finds these by the weights' addresses, and with them the placement.
            Slots(ranks.gpu, placement.experts, name).remember(experts)
            return cls(
                buffer,
                router,
                experts,
                shared,
                combine_quantize=combine_quantize,
                max_scratch_bytes=max_scratch_bytes,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Compiled graphs find a layer by its name, so a copy needs its own."""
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
        return Placement(self._slots.experts, Ranks(self._buffer).geometry.num_ranks)

    def expert_load(self, *, clear: bool = False) -> Any:
        """How often the tokens of all ranks have chosen each expert, as NumPy int64: for `balance`.

        Collective, and waits for the GPU. `clear` starts the count again.
        """
        ranks, slots = Ranks(self._buffer), self._slots
        ranks.gpu.synchronize("expert_load()")
        with ranks.together("adding up a layer's load"):
            ranks.require_same("layers", {"the layer": slots.layer, "experts": len(slots.load)})
            by_rank = ranks.gather("loads", slots.read_load().tolist())
        if clear:
            slots.clear_load()
        return np.sum(by_rank, axis=0, dtype=np.int64)

    def rebalance(self, placement: Placement) -> None:
        """Moves the experts' weights to their new slots, in place. Graphs stay valid.

        Collective, and waits for the GPU. If one rank fails, all raise and nothing has changed.
        """
        ranks, slots = Ranks(self._buffer), self._slots
        ranks.gpu.synchronize("rebalance()")
        with ranks.together("rebalancing a layer"):
            check_placement(ranks, placement, len(slots.load))
            slots.require_sole_owner(self._experts)
            (buffer := self._buffer).check()
            own = buffer.buffers[0] if isinstance(buffer, LocalCluster) else buffer
            move = Move(own, self._experts, slots.experts, placement.experts)
            facts = {
                "the present placement": checksum(self.placement.experts),
                "the layer": slots.layer,
            }
            ranks.require_same("layers", facts | {"an expert's bytes": move.sizes})
            held = ranks.gather("slots", [move.held.start, move.held.stop])
            move.prepare([*starmap(range, held)])
            ranks.gather("every rank's go-ahead", None)
            move.exchange()
        move.commit()
        slots.change_to(placement.experts)
        slots.remember(self._experts)  # A framework may have given the arrays other memory.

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
        def arguments(*inputs_and_out: Any) -> tuple[Any, ...]:
            """Of one rank's MoeCall."""
            *inputs, out = inputs_and_out
            require_no_grad("a MoE", INPUTS, inputs)
            return inputs, weights, self._recipe, out, allocator, self._owners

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
    signature: Any = None,
    max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    has_fp8_replies: bool = False,
) -> tuple[list[Any], Recipe]:
    """The arrays are in the order of LAYER_ARRAYS."""
    arrays = [getattr(router, name) for name in ROUTER_ARRAYS]
    arrays += [getattr(part, name, None) for part in (experts, shared) for name in EXPERT_ARRAYS]
    limits = experts.limit, shared.limit if shared else None
    return [*arrays, table, load, signature], Recipe(
        router._rule, *limits, max_scratch_bytes, has_fp8_replies
    )
