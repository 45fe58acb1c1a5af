"""V1's Buffer, and its normal calls: the rank layout, for any number of tokens."""

from __future__ import annotations

from typing import Any

from ..calls import executor
from ..calls.call import Call
from ..compilers import untraced
from ..plan.checks import as_integer, check_integer, dtype_name
from ..plan.layout import LAYOUT, split_counts
from ..plan.sizes import ITEM_BYTES, MAX_TOKENS, round_up
from ..runtime.submission import Submission
from .arena import Arena, ArenaHandle
from .core import Core, Step, first_of, own_routed, split_bias, split_rows
from .frameworks import likely_framework
from .low_latency import LowLatencyCalls
from .routes import Request
from .sizing import ArenaSpec, Config, split_bytes
from .utils import EventHandle, EventOverlap

_HANDLE_OUTPUTS = ("source", "source_ends", "source_matrix")


@untraced
class Buffer(LowLatencyCalls):
    """Results are arrays of the framework that `x` or `topk_idx` came from.

    `timeout` and `ranks_per_node` are cupy_ep's own, as in its Config.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool | None = None,
        timeout: float = 100.0,
        ranks_per_node: int | None = None,
    ) -> None:
        if group is None and comm is None:
            raise TypeError("Buffer needs group or comm, got neither")
        self.num_nvl_bytes = check_integer("num_nvl_bytes", num_nvl_bytes, 0, None)
        self.num_rdma_bytes = check_integer("num_rdma_bytes", num_rdma_bytes, 0, None)
        self.group = comm if group is None else group
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self.explicitly_destroy = explicitly_destroy
        core = Core(self.group)
        self.rank, self.group_size = core.group.rank, core.group.size

        ranks = self.group_size, ranks_per_node or core.group.ranks_per_node
        normal = ArenaSpec.of(
            *ranks, forwards=True, is_spare=not num_nvl_bytes and low_latency_mode, timeout=timeout
        )
        low_latency = ArenaSpec.of(
            *ranks, masks=bool(enable_shrink), is_spare=not low_latency_mode, timeout=timeout
        )
        given = self.num_nvl_bytes, self.num_rdma_bytes
        for_normal, each = map(
            core.fewest, split_bytes(normal, low_latency, *given, low_latency_mode)
        )
        self._normal = Arena(core.group, normal, for_normal)
        first, second = (Arena(core.group, low_latency, each) for _ in range(2))
        super().__init__(core, (first, second))

    def destroy(self) -> None:
        """Collective, unless a peer is lost or masked."""
        self._core.close()

    def get_comm_stream(self) -> Any:
        """The stream of calls with `async_finish`."""
        return self._core.callers_comm_stream()

    def get_local_buffer_tensor(
        self, dtype: Any, size: Any = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Any:
        """Not the buffer's own memory, which nothing has to clean. Without a `size`, all its
        items are one and the same."""
        framework, name = likely_framework(self._core.gpu), dtype_name(dtype)
        if size is not None:
            return framework.empty(tuple(size), name)
        nbytes = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        return framework.repeated(
            framework.empty((1,), name), nbytes // ITEM_BYTES.get(name, 1) - offset
        )

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """For normal calls that are given no `config`."""
        Buffer.num_sms = check_integer("new_num_sms", new_num_sms, 1, None)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which here it does on every GPU."""
        return True

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_dispatch_layout(
        self,
        topk_idx: Any,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, EventOverlap]:
        """Tokens per rank, per node (None on one node) and per expert; which rank gets which."""
        gpu, nodes = self._core.gpu, self._normal.endpoint.geometry.nodes
        with Step(self._core, self._normal, topk_idx) as step:
            context = step.begin({"topk_idx": topk_idx}, (previous_event,), async_finish)
            step.is_awaited = False
            shape = as_integer("num_experts", num_experts), nodes.num_ranks, nodes.size
            facts = gpu.sms, *shape, True
            with Submission(gpu, "deep_ep", context.stream, topk_idx) as work:
                arrays, allocator = [topk_idx, None, None], step.framework.allocator
                call = Call(work, LAYOUT, arrays, facts, allocator, also_held=context.held)
                _, counts, in_rank = executor.run(work, call)
            step.made({"topk_idx": topk_idx, "out.counts": counts, "out.in_rank": in_rank})
        per_expert, per_rank, per_node = split_counts(counts, num_experts, nodes.num_ranks).values()
        give = step.framework.give
        per_node = give(per_node) if nodes.has_network else None
        return give(per_rank), per_node, give(per_expert), give(in_rank), step.event

    def dispatch(
        self,
        x: Any,
        handle: Any = None,
        num_tokens_per_rank: Any = None,
        num_tokens_per_rdma_rank: Any = None,
        is_token_in_rank: Any = None,
        num_tokens_per_expert: Any = None,
        topk_idx: Any = None,
        topk_weights: Any = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, list[int] | None, Any, EventOverlap]:
        """The rows, their local ids and weights, each local expert's count, and a handle."""
        arena = self._normal
        with Step(self._core, arena, first_of(x)) as step:
            inputs = split_rows(x)
            request = Request(
                "rank", self.group_size, MAX_TOKENS, (), _sms_of(config), keeps_repeats=True
            )
            if handle is not None:
                if topk_idx is not None or topk_weights is not None:
                    raise ValueError("topk_idx and topk_weights must be None with handle")
                routed = self._routed(handle)
                context = step.begin(
                    inputs | {"handle": routed.array}, (previous_event,), async_finish
                )
                request = request._replace(capacity=routed.route.rows.capacity)
                arrays = step.made(arena.dispatch(context, inputs, request, routed)[0])
                return step.rows(inputs, arrays), None, None, None, None, step.event

            choices = _choices(topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert)
            inputs |= choices
            if num_tokens_per_expert is not None:
                request = request._replace(num_experts=len(num_tokens_per_expert))
            alignment = check_integer("expert_alignment", expert_alignment, 1, None)
            worst = check_integer("num_worst_tokens", num_worst_tokens, 0, None)
            outputs = *_HANDLE_OUTPUTS, *(name for name in choices if name.startswith("topk"))
            request, counts = request._replace(outputs=outputs), []
            context = step.begin(inputs, (previous_event,), async_finish)
            if worst:
                arrays, routed = arena.dispatch(context, inputs, request._replace(capacity=worst))
                arena.expect_overflow(context.stream or step.framework.current_stream())
            else:
                arrays, routed, counted = arena.dispatch_sized(context, inputs, request)
                if num_tokens_per_expert is not None:
                    counts = [round_up(count, alignment) for count in counted.tokens_per_expert]
            step.made(arrays)

        names = "topk_idx", "topk_weights", *_HANDLE_OUTPUTS
        ids, weights, tokens, ends, matrix = (
            step.framework.give(arrays[f"out.{n}"]) for n in names
        )
        # Callers read the running sum of rows by source: at [0] on one node, else at [-4].
        handle = matrix, routed, ends, tokens, is_token_in_rank, None
        return step.rows(inputs, arrays), ids, weights, counts, handle, step.event

    def combine(
        self,
        x: Any,
        handle: Any,
        topk_weights: Any = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, EventOverlap]:
        """The unweighted sums of the rows and of `topk_weights`."""
        with Step(self._core, self._normal, x) as step:
            routed, sms = self._routed(handle), _sms_of(config)
            inputs = {"y": x, "values": topk_weights, "handle": routed.array} | split_bias(bias)
            context = step.begin(inputs, (previous_event,), async_finish)
            arrays = step.made(
                self._normal.combine(
                    context, inputs, routed, exact=False, sums_ranks=True, num_sms=sms
                )
            )
        give = step.framework.give
        return give(arrays["out"]), give(arrays["out.values"]), step.event

    def _routed(self, handle: Any) -> ArenaHandle:
        is_handle = isinstance(handle, tuple | list) and len(handle) > 1
        return own_routed(handle[1] if is_handle else None, [self._normal], "dispatch")


def _sms_of(config: Config | None) -> int | None:
    return as_integer("num_sms", getattr(config, "num_sms", 0) or Buffer.num_sms)


def _choices(topk_idx: Any, topk_weights: Any, in_rank: Any, per_expert: Any) -> dict[str, Any]:
    """The arrays that route a dispatch."""
    if topk_idx is not None:
        if per_expert is None:
            raise TypeError("dispatch needs num_tokens_per_expert with topk_idx, got None")
        weights = {} if topk_weights is None else {"topk_weights": topk_weights}
        return {"topk_idx": topk_idx, **weights}
    if topk_weights is not None:
        raise ValueError("topk_weights must be None without topk_idx")
    if in_rank is None:
        raise TypeError("dispatch needs handle, topk_idx or is_token_in_rank, got none of them")
    return {"is_token_in_rank": in_rank, "num_tokens_per_expert": per_expert}
