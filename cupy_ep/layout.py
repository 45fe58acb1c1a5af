"""Counts where a rank's tokens are going."""

from typing import Any

from .plan.checks import check_integer
from .plan.formats import ArraySpec
from .plan.layout import LayoutShape, layout_launches
from .results import DispatchLayout
from .runtime.arrays import new_array
from .runtime.devices import current_gpu
from .runtime.ranges import annotated
from .runtime.submission import Submission


@annotated
def get_dispatch_layout(
    topk_idx: Any,
    num_experts: int,
    num_ranks: int,
    ranks_per_node: int | None = None,
    *,
    num_sms: int | None = None,
    stream: Any = None,
) -> DispatchLayout:
    """There is no communication, and `dispatch` never needs the result.

    Args:
        topk_idx: [T, top_k] int32 or int64 expert ids. Those out of range count for nothing.
        num_experts: On all ranks together.
        num_ranks: That the experts are spread over.
        ranks_per_node: By default all ranks are on one node.
        num_sms: The most SMs to occupy.
        stream: By default the current stream of the framework that owns `topk_idx`.
    """
    gpu = current_gpu()
    sms = gpu.sms if num_sms is None else min(gpu.sms, check_integer("num_sms", num_sms, 1, None))
    with Submission(gpu, stream, topk_idx) as work:
        ids = work.input("topk_idx", topk_idx, any_offset=True)
        shape = LayoutShape.of(ids, num_experts, num_ranks, ranks_per_node)
        counts = new_array(ArraySpec((shape.num_counts,), "int32"))
        in_rank = new_array(ArraySpec((ids.shape[0], shape.num_ranks), "bool"))
        outputs = work.own(counts), work.own(in_rank)
        wide = ids.dtype == "int64"
        work.launch(*layout_launches(shape, sms, len(in_rank), ids.address, wide, *outputs))
    return DispatchLayout(**shape.split(counts), token_in_rank=in_rank)
