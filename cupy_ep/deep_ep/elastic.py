"""V2's ElasticBuffer: the rank layout, or if it expands the expert layout."""

from __future__ import annotations

from typing import Any

from ..compilers import untraced
from ..plan.checks import as_integer, check_integer
from ..plan.sizes import MAX_HIDDEN, MAX_TOKENS, MAX_TOP_K, ceil_div, padded_top_k, round_up
from ..runtime.communicators import as_communicator
from .arena import Arena, ArenaHandle, Arrays
from .core import Core, Step, first_of, own_routed, split_bias, split_rows
from .dispatch_plans import LOAD
from .frameworks import Framework
from .routes import Counted, Request, worst_case_rows
from .sizing import MIB, RANKS_PER_NODE, ArenaSpec
from .utils import EventHandle, EventOverlap

# What a call that is to run beside the caller's GEMMs takes by default.
_SMS_BESIDE_COMPUTE = 32
_SIZES = ("num_experts", "num_max_tokens_per_rank", "expert_alignment")


class EPHandle:
    """A dispatch's routing. Without the host's wait, its list is empty and its two numbers of rows
    are those of the worst case.

    Attributes:
        psum_num_recv_tokens_per_scaleup_rank: The running sum of the tokens from each source.
        psum_num_recv_tokens_per_expert: Where each expert's rows end, if expanded. Otherwise the
            running sum of the aligned counts.
        num_recv_tokens_per_expert_list: The aligned counts.
    """

    def __init__(
        self,
        request: Request,
        routed: ArenaHandle,
        arrays: Arrays,
        counted: Counted | None,
        framework: Framework,
        topk_idx: Any,
    ) -> None:
        """Only a dispatch makes one."""
        self.routed, self._framework, self._topk_idx = routed, framework, topk_idx
        self._counted = counted
        self.do_expand, self.num_sms = request.layout == "expert", request.num_sms
        self.num_experts, self.num_max_tokens_per_rank = request.num_experts, request.max_tokens
        self.expert_alignment = alignment = request.alignment
        ends, counts = arrays["out.source_ends"], arrays["out.counts"]
        self.psum_num_recv_tokens_per_scaleup_rank = framework.give(ends)
        self.psum_num_recv_tokens_per_expert = framework.give(arrays["out.expert_ends"])
        self.num_unaligned_recv_tokens_per_expert = framework.give(counts)
        aligned = [round_up(n, alignment) for n in counted.tokens_per_expert] if counted else []
        self.num_recv_tokens_per_expert_list = aligned
        if counted:
            self.num_recv_tokens, self.num_expanded_tokens = counted.arrivals, sum(aligned)
        else:
            self.num_recv_tokens = arrivals = ends.shape[0] * request.max_tokens
            shape = routed.route.columns, counts.shape[0]
            self.num_expanded_tokens = worst_case_rows(arrivals, *shape, alignment)

    @property
    def topk_idx(self) -> Any:
        """The dispatch's. A copy is made only here, from what the kernels have kept."""
        if self._topk_idx is not None:
            return self._topk_idx
        return self._framework.give(self._framework.widened(self.routed.topk_idx))

    def capacity(self, do_expand: bool) -> int:
        return self.num_expanded_tokens if do_expand else self.num_recv_tokens


@untraced
class ElasticBuffer:
    """Results are arrays of the framework that `x` came from.

    `ranks_per_node` is cupy_ep's own, as in its Config.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        ranks_per_node: int | None = None,
    ) -> None:
        if num_cpu_bytes:
            raise NotImplementedError(
                "num_cpu_bytes must be 0: it is for Engram, which is not built"
            )
        self.num_max_tokens_per_rank = check_integer(
            "num_max_tokens_per_rank", num_max_tokens_per_rank, 0, MAX_TOKENS
        )
        self._top_k = check_integer("num_topk", num_topk, 0, MAX_TOP_K)
        self.group, self.explicitly_destroy = group, explicitly_destroy
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps
        self._core = core = Core(group)
        self.rank_idx, self.num_ranks = core.group.rank, core.group.size
        leaves_sms = prefer_overlap_with_compute and self.num_ranks > 1
        self._default_sms = min(core.gpu.sms, _SMS_BESIDE_COMPUTE) if leaves_sms else core.gpu.sms

        ranks = self.num_ranks, ranks_per_node or core.group.ranks_per_node
        spec = ArenaSpec.of(*ranks, forwards=bool(allow_hybrid_mode), timeout=num_gpu_timeout_secs)
        if num_bytes is None:
            sizes = num_max_tokens_per_rank, hidden, num_topk
            num_bytes = _needed_bytes(spec, *sizes, not allow_multiple_reduction)
        self.num_bytes = check_integer("num_bytes", num_bytes, 0, None)
        self._arena = Arena(core.group, spec, core.fewest(self.num_bytes))

    def destroy(self) -> None:
        """Collective, unless a peer is lost."""
        self._core.close()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        spec = ArenaSpec.of(as_communicator(group).size, RANKS_PER_NODE, forwards=allow_hybrid_mode)
        sizes = num_max_tokens_per_rank, hidden, num_topk
        return _needed_bytes(spec, *sizes, not allow_multiple_reduction)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> Any:
        """The stream of calls with `async_with_compute_stream`."""
        return self._core.callers_comm_stream()

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The nodes, and the ranks of each."""
        size = self._arena.endpoint.geometry.nodes.size
        return ceil_div(self.num_ranks, size), size

    def get_logical_domain_size(self) -> tuple[int, int]:
        """To a handle, all ranks are scale-up ranks."""
        return 1, self.num_ranks

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *bandwidths: float, **named_bandwidths: float
    ) -> int:
        """What a dispatch takes if its `num_sms` is 0."""
        return self._default_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """NVSHMEM has the queue pairs, so any number will do."""
        return self.num_allocated_qps

    def dispatch(
        self,
        x: Any,
        topk_idx: Any = None,
        topk_weights: Any = None,
        cumulative_local_expert_recv_stats: Any = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Any, Any, Any, EPHandle, EventOverlap]:
        """The rows, their local ids unless expanded, their weights, a handle and an event."""
        arena = self._arena
        with Step(self._core, arena, first_of(x)) as step:
            repeats = None if handle is None else self._routed(handle)
            sizes = num_experts, num_max_tokens_per_rank, expert_alignment
            experts, limit, alignment = self._sizes(sizes, handle, topk_idx, do_cpu_sync)
            inputs = split_rows(x)
            inputs |= {"topk_idx": topk_idx, "topk_weights": topk_weights}
            inputs |= {
                LOAD: cumulative_local_expert_recv_stats,
                "handle": repeats and repeats.array,
            }
            # A combine reads its rows in the layout of its handle.
            makes_handle = handle is None or handle.do_expand != bool(do_expand)
            outputs = ("source_ends", "expert_ends") * makes_handle
            outputs += ("topk_idx",) * (not do_expand) + ("topk_weights",) * (
                topk_weights is not None
            )
            is_by_column = use_tma_aligned_col_major_sf and inputs["scales"] is not None
            sms = as_integer("num_sms", num_sms) or self._default_sms
            request = Request(
                *("expert" if do_expand else "rank", experts, limit, outputs, sms),
                top_k=self._top_k,
                alignment=alignment,
                capacity=None if handle is None else handle.capacity(do_expand),
                scale_order="column" if is_by_column else "row",
                zeroes_gaps=bool(do_zero_padding),
            )
            events = previous_event, previous_event_before_epilogue
            context = step.begin(inputs, events, async_with_compute_stream)
            counted = None if handle is None else handle._counted
            if handle is None and (do_cpu_sync is None or do_cpu_sync):
                arrays, routed, counted = arena.dispatch_sized(context, inputs, request)
            else:
                arrays, routed = arena.dispatch(context, inputs, request, repeats)
            step.made(arrays)

        give = step.framework.give
        if handle is None or makes_handle:
            kept_ids = None if do_handle_copy else topk_idx
            handle = EPHandle(request, routed, arrays, counted, step.framework, kept_ids)
        ids, weights = give(arrays["out.topk_idx"]), give(arrays["out.topk_weights"])
        return step.rows(inputs, arrays), ids, weights, handle, step.event

    def combine(
        self,
        x: Any,
        handle: EPHandle,
        topk_weights: Any = None,
        bias: Any = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, EventOverlap]:
        """The unweighted sums, each choice's entry of `topk_weights`, and an event."""
        with Step(self._core, self._arena, x) as step:
            routed, exact = self._routed(handle), not self.allow_multiple_reduction
            inputs = {"y": x, "values": topk_weights, "handle": routed.array} | split_bias(bias)
            events = previous_event, previous_event_before_epilogue
            context = step.begin(inputs, events, async_with_compute_stream)
            sms = as_integer("num_sms", num_sms) or handle.num_sms
            arrays = step.made(
                self._arena.combine(context, inputs, routed, exact=exact, num_sms=sms)
            )
        give = step.framework.give
        return give(arrays["out"]), give(arrays["out.values"]), step.event

    def _routed(self, handle: Any) -> ArenaHandle:
        return own_routed(getattr(handle, "routed", None), [self._arena], "dispatch")

    def _sizes(
        self, sizes: tuple[Any, ...], handle: EPHandle | None, topk_idx: Any, waits: bool | None
    ) -> list[int]:
        """The values of `_SIZES`, from those of a call."""
        asked = [*map(as_integer, _SIZES, sizes)]
        if handle is None:
            if topk_idx is None or asked[0] is None:
                raise TypeError("dispatch needs topk_idx and num_experts, or else handle")
            defaults = 0, self.num_max_tokens_per_rank, 1
            return [own if one is None else one for one, own in zip(asked, defaults, strict=True)]
        if topk_idx is not None or waits:
            raise ValueError("topk_idx and do_cpu_sync must not be set with handle")
        for name, one in zip(_SIZES, asked, strict=True):
            if one not in (None, getattr(handle, name)):
                raise ValueError(f"{name} must be the handle's, {getattr(handle, name)}, got {one}")
        return [getattr(handle, name) for name in _SIZES]


def _needed_bytes(spec: ArenaSpec, max_tokens: int, hidden: int, top_k: int, exact: bool) -> int:
    nbytes = spec.bytes_for_normal_calls(
        check_integer("hidden", hidden, 1, MAX_HIDDEN),
        padded_top_k(0, check_integer("num_topk", top_k, 0, MAX_TOP_K)),
        check_integer("num_max_tokens_per_rank", max_tokens, 1, MAX_TOKENS),
        exact=exact,
    )
    return round_up(nbytes, 2 * MIB)
