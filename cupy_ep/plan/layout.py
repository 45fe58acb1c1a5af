"""The plan of get_dispatch_layout."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from .builds import CLEAR_COUNTS, tally_constants
from .checks import Shaped, check_array, check_integer
from .formats import ArraySpec
from .kernels import Kernel
from .nodes import Nodes
from .plans import Description, Operands, Operation, Plan
from .sizes import MAX_EXPERTS, MAX_RANKS, MAX_TOP_K, ceil_div
from .tokens import Tokens

_MAX_ROWS = 1 << 25  # So that every id's index fits in 31 bits.
_THREADS = 1024
# Fewer would only add to the blocks that sum into the same counts.
_FEWEST_TOKENS_A_BLOCK = 64


class LayoutShape(NamedTuple):
    num_ranks: int
    num_experts: int
    top_k: int
    ranks_per_node: int

    @classmethod
    def of(
        cls, ids: Shaped, num_experts: Any, num_ranks: Any, ranks_per_node: Any
    ) -> "LayoutShape":
        num_experts = check_integer("num_experts", num_experts, 1, MAX_EXPERTS)
        num_ranks = check_integer("num_ranks", num_ranks, 1, min(MAX_RANKS, num_experts))
        ranks_per_node = num_ranks if ranks_per_node is None else ranks_per_node
        ranks_per_node = check_integer("ranks_per_node", ranks_per_node, 1, MAX_RANKS)
        check_array("topk_idx", ids, (None, None), ("int32", "int64"))
        check_integer("topk_idx's rows", ids.shape[0], 0, _MAX_ROWS)
        top_k = check_integer("topk_idx's columns", ids.shape[1], 1, MAX_TOP_K)
        return cls(num_ranks, num_experts, top_k, ranks_per_node)

    @property
    def num_counts(self) -> int:
        """Experts, then ranks, then nodes."""
        return self.num_experts + self.num_ranks + ceil_div(self.num_ranks, self.ranks_per_node)


@cache
def layout_kernels(shape: LayoutShape) -> tuple[Kernel, Kernel]:
    nodes = Nodes(shape.num_ranks, shape.ranks_per_node)
    tally = tally_constants(nodes, shape.num_experts, shape.top_k, 2 * _FEWEST_TOKENS_A_BLOCK)
    count = Kernel("layout_count", tally | {"kThreads": _THREADS})
    return CLEAR_COUNTS, count


def plan_layout(
    given: Mapping[str, Description],
    sms: int,
    num_experts: Any,
    num_ranks: Any,
    ranks_per_node: Any,
    counts_repeats: bool = False,
) -> Plan:
    operands = Operands(given)
    ids = operands.required("topk_idx")
    shape, rows = LayoutShape.of(ids, num_experts, num_ranks, ranks_per_node), ids.shape[0]
    data = operands.input("topk_idx", any_offset=True)
    counts = operands.output("counts", ArraySpec((shape.num_counts,), "int32"))
    clear, count = layout_kernels(shape)
    counting = count.launch(
        max(1, min(sms, rows // _FEWEST_TOKENS_A_BLOCK)),
        ids=Tokens(rows, 0, 0, data, ids.dtype == "int64").routing["ids"],
        counts=counts,
        counts_repeats=counts_repeats,
        token_in_rank=operands.output("token_in_rank", ArraySpec((rows, shape.num_ranks), "bool")),
    )
    return Plan(operands, [[clear.launch(1, counts=counts, size=shape.num_counts), counting]])


def split_counts(counts: Any, num_experts: int, num_ranks: int) -> dict[str, Any]:
    first_node = num_experts + num_ranks
    return {
        "tokens_per_expert": counts[:num_experts],
        "tokens_per_rank": counts[num_experts:first_node],
        "tokens_per_node": counts[first_node:],
    }


LAYOUT = Operation(plan_layout, ("topk_idx", "counts", "token_in_rank"))
