"""V1's low-latency calls: the batched layout and an exact reduction."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..compilers import untraced
from ..errors import Error
from ..plan.checks import as_integer, check_integer
from ..plan.codes import MaskEdit, Phase
from .arena import Arena, ArenaHandle, Context
from .core import Core, Step, own_routed
from .dispatch_plans import LOAD
from .frameworks import framework_of, likely_framework
from .routes import WAITS, Request
from .sizing import low_latency_bytes
from .utils import EventOverlap

Hook = Callable[[], None]

_OUTPUTS = ("source", "source_runs")


class _Kept(NamedTuple):
    """For as long as a handle's first array lives."""

    watch: Any
    routed: ArenaHandle
    rows_by_width: dict[int, Any]  # For zero_copy.


@untraced
class LowLatencyCalls:
    """Two can be in flight, each in an arena of its own."""

    def __init__(self, core: Core, arenas: tuple[Arena, Arena]) -> None:
        self._core, self._arenas = core, arenas
        # By the id of a handle's first array, since callers take the tuple apart and rebuild it.
        self._kept: dict[int, _Kept] = {}
        if arenas[0].endpoint.geometry.masks:
            arenas[0].endpoint.pair_with(arenas[1].endpoint)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def low_latency_dispatch(
        self,
        x: Any,
        topk_idx: Any,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Any = None,
        dispatch_wait_recv_cost_stats: Any = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Any = None,
    ) -> tuple[Any, Any, tuple[Any, ...], EventOverlap, Hook | None]:
        """The rows by local expert, their counts, a handle, an event and a hook."""
        # Never by turns: ranks that replay and ranks that call eagerly must choose alike.
        first, second = self._arenas
        arena = second if first.in_flight and not second.in_flight else first
        with Step(self._core, arena, x) as step:
            if topk_idx is None:
                raise TypeError("topk_idx must be a GPU array, got None")
            limit = as_integer("num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank)
            experts = as_integer("num_experts", num_experts)
            cast, order = _format(use_fp8, round_scale, use_ue8m0, use_nvfp4)
            request = Request(
                "batched", experts or 0, limit or 0, _OUTPUTS, cast=cast, scale_order=order
            )
            inputs = {
                "x": x,
                "topk_idx": topk_idx,
                "global_scale": x_global_scale if use_nvfp4 else None,
                LOAD: cumulative_local_expert_recv_stats,
                WAITS[Phase.DISPATCH]: dispatch_wait_recv_cost_stats,
            }
            context = self._begin(step, inputs, async_finish, return_recv_hook)
            arrays, routed = arena.dispatch(context, inputs, request, is_split=return_recv_hook)
            step.made(arrays)

        give, rows, scales = step.framework.give, arrays["out.x"], arrays["out.scales"]
        hidden = rows.shape[-1]
        if use_nvfp4:
            hidden, rows = 2 * hidden, step.framework.permuted(rows, (1, 2, 0))
            scales = step.framework.permuted(scales, (3, 4, 1, 5, 2, 0))
        tokens = give(arrays["out.source"])
        watch = weakref.ref(tokens, partial(self._kept.pop, id(tokens)))
        self._kept[id(tokens)] = _Kept(watch, routed, {})
        return (
            give(rows) if scales is None else (give(rows), give(scales)),
            give(arrays["out.counts"]),
            (tokens, give(arrays["out.source_runs"]), limit, hidden, experts),
            step.event,
            arena.hook() if return_recv_hook else None,
        )

    def low_latency_combine(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Any = None,
        combine_wait_recv_cost_stats: Any = None,
        overlap: bool = False,
        src_signals: Any = None,
        src_signal_expect_value: int = 0,
        *,
        packed_recv_count: Any = None,
        comp_signal: Any = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 0,
    ) -> tuple[Any, EventOverlap, Hook | None]:
        """The weighted sums, an event and a hook. All after `overlap` only serves that."""
        kept = self._kept_for(handle)
        arena = kept.routed.arena if kept else self._arenas[0]
        with Step(self._core, arena, topk_weights if x is None else x) as step:
            if use_logfmt:
                raise NotImplementedError("use_logfmt is not built: it is lossy, so leave it False")
            if overlap:
                raise NotImplementedError(
                    "overlap=True is not built: a combine cannot start while a GEMM still writes x"
                )
            routed = own_routed(kept and kept.routed, self._arenas, "low_latency_dispatch")
            if zero_copy:
                x = _zero_copy_rows(kept, handle)
            inputs = {
                "y": x,
                "topk_idx": topk_idx,
                "topk_weights": topk_weights,
                "handle": routed.array,
                "out": out,
                WAITS[Phase.COMBINE]: combine_wait_recv_cost_stats,
            }
            context = self._begin(step, inputs, async_finish, return_recv_hook)
            arrays = arena.combine(context, inputs, routed, exact=True, is_split=return_recv_hook)
            step.made(arrays)
        sums = step.framework.give(arrays["out"]) if out is None else out
        return sums, step.event, arena.hook() if return_recv_hook else None

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Any:
        """Where the experts' outputs go for a combine with `zero_copy`."""
        kept = self._kept_for(handle)
        routed = own_routed(kept and kept.routed, self._arenas, "low_latency_dispatch")
        assert kept is not None
        if (hidden := handle[3]) not in kept.rows_by_width:
            framework = framework_of(handle[0], self._core.gpu)
            rows = framework.empty((*routed.route.rows.shape, hidden), "bfloat16")
            kept.rows_by_width[hidden] = framework.give(rows)
        return kept.rows_by_width[hidden]

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is never anything to clean."""

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        rank = check_integer("rank_to_mask", rank_to_mask, 0, self._core.group.size - 1)
        self._edit_masks(MaskEdit.MASK if mask else MaskEdit.UNMASK, rank)

    def low_latency_query_mask_buffer(self, mask_status: Any) -> None:
        """Writes 1 for each masked rank, and 0 for the others."""
        if mask_status is None:
            raise TypeError("mask_status must be a GPU array, got None")
        self._edit_masks(MaskEdit.QUERY, out=mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """It waits for no rank, but all that are to go on together must call it."""
        self._edit_masks(MaskEdit.CLEAN)

    def _edit_masks(self, edit: int, rank: int = 0, out: Any = None) -> None:
        gpu, (first, second) = self._core.gpu, self._arenas
        self._core.require_open()
        if not first.endpoint.geometry.masks:
            raise Error("masks need a buffer that was made with enable_shrink=True")
        for arena in self._arenas if edit in (MaskEdit.UNMASK, MaskEdit.CLEAN) else ():
            arena.receive()
            if edit == MaskEdit.CLEAN:
                arena.forget_errors()
        framework = likely_framework(gpu) if out is None else framework_of(out, gpu)
        first.edit_masks(Context(framework), second, edit, rank, out)

    def _begin(self, step: Step, inputs: Any, async_finish: bool, has_hook: bool) -> Context:
        if async_finish and has_hook:
            raise ValueError("async_finish and return_recv_hook must not both be set")
        first, second = self._arenas
        (second if step.arena is first else first).poll()
        return step.begin(inputs, (), async_finish)

    def _kept_for(self, handle: Any) -> _Kept | None:
        is_handle = isinstance(handle, tuple | list) and len(handle) == 5
        return self._kept.get(id(handle[0])) if is_handle else None


def _format(
    use_fp8: bool, round_scale: bool, use_ue8m0: bool, use_nvfp4: bool
) -> tuple[str | None, str]:
    """The cast, and the order of its scales."""
    if use_nvfp4:
        return "nvfp4", "tile"
    if not use_fp8:
        return None, "row"
    if use_ue8m0 and not round_scale:
        raise ValueError("use_ue8m0 needs round_scale=True")
    return "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "float32", "column"


def _zero_copy_rows(kept: _Kept | None, handle: Any) -> Any:
    if kept is None or handle[3] not in kept.rows_by_width:
        raise Error("zero_copy needs the rows in get_next_low_latency_combine_buffer(handle)")
    return kept.rows_by_width[handle[3]]
