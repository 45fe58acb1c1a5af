"""Counts where a rank's tokens are going."""

from typing import Any

from .calls import executor
from .calls.call import Allocator, Call
from .compilers import untraced
from .plan.checks import as_integer, check_integer
from .plan.layout import LAYOUT, split_counts
from .results import DispatchLayout
from .runtime.devices import current_gpu
from .runtime.submission import Submission


@untraced
def get_dispatch_layout(
    topk_idx: Any,
    num_experts: int,
    num_ranks: int,
    ranks_per_node: int | None = None,
    *,
    num_sms: int | None = None,
    allocator: Allocator | None = None,
    stream: Any = None,
) -> DispatchLayout:
    """There is no communication, and `dispatch` never needs the result.

    Args:
        topk_idx: [T, top_k] int32 or int64 expert ids. Those out of range count for nothing.
        num_experts: On all ranks together.
        num_ranks: That the experts are spread over.
        ranks_per_node: By default all ranks are on one node.
        num_sms: The most SMs to occupy.
        allocator: From a shape and a dtype's name, makes the result's memory.
        stream: By default the current stream of the framework that owns `topk_idx`.
    """
    gpu = current_gpu()
    sms = gpu.sms if num_sms is None else min(gpu.sms, check_integer("num_sms", num_sms, 1, None))
    shape = {"num_experts": num_experts, "num_ranks": num_ranks, "ranks_per_node": ranks_per_node}
    facts = sms, *map(as_integer, shape, shape.values())
    with Submission(gpu, "cupy_ep.get_dispatch_layout", stream, topk_idx) as work:
        call = Call(work, LAYOUT, [topk_idx, None, None], facts, allocator)
        _, counts, in_rank = executor.run(work, call)
    return DispatchLayout(**split_counts(counts, num_experts, num_ranks), token_in_rank=in_rank)
