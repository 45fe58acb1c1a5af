"""The plan of get_dispatch_layout."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from .builds import CLEAR_COUNTS, tally_constants
from .checks import Shaped, check_array, check_integer
from .formats import ArraySpec
from .kernels import Kernel, Phase
from .nodes import Nodes
from .plans import Description, Operands, Operation, Plan
from .sizes import MAX_EXPERTS, MAX_RANKS, MAX_TOP_K, ceil_div, padded_top_k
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
    as_deep_ep: bool = False  # Choices are padded, and an expert counts for each mention.

    @classmethod
    def of(
        cls,
        ids: Shaped,
        num_experts: Any,
        num_ranks: Any,
        ranks_per_node: Any,
        as_deep_ep: bool = False,
    ) -> "LayoutShape":
        num_experts = check_integer("num_experts", num_experts, 1, MAX_EXPERTS)
        num_ranks = check_integer("num_ranks", num_ranks, 1, min(MAX_RANKS, num_experts))
        ranks_per_node = num_ranks if ranks_per_node is None else ranks_per_node
        ranks_per_node = check_integer("ranks_per_node", ranks_per_node, 1, MAX_RANKS)
        check_array("topk_idx", ids, (None, None), ("int32", "int64"))
        check_integer("topk_idx's rows", ids.shape[0], 0, _MAX_ROWS)
        top_k = check_integer(
            "topk_idx's columns", ids.shape[1], min(ids.shape[0], 1) if as_deep_ep else 1, MAX_TOP_K
        )
        top_k = padded_top_k(top_k) if as_deep_ep else top_k
        return cls(num_ranks, num_experts, top_k, ranks_per_node, as_deep_ep)

    @property
    def num_counts(self) -> int:
        """Experts, then ranks, then nodes."""
        return self.num_experts + self.num_ranks + ceil_div(self.num_ranks, self.ranks_per_node)


@cache
def layout_kernels(shape: LayoutShape) -> tuple[Kernel, Kernel]:
    nodes = Nodes(shape.num_ranks, shape.ranks_per_node)
    tally = tally_constants(nodes, shape.num_experts, shape.top_k, 2 * _FEWEST_TOKENS_A_BLOCK)
    modes = dict.fromkeys(("kPadsChoices", "kCountsRepeats"), shape.as_deep_ep)
    count = Kernel("layout_count", tally | {"kThreads": _THREADS} | modes)
    return CLEAR_COUNTS, count


def plan_layout(
    given: Mapping[str, Description],
    sms: int,
    num_experts: Any,
    num_ranks: Any,
    ranks_per_node: Any,
    as_deep_ep: bool = False,
) -> Plan:
    operands = Operands(given)
    ids = operands.required("topk_idx")
    shape = LayoutShape.of(ids, num_experts, num_ranks, ranks_per_node, as_deep_ep)
    return Plan(operands, [layout_launches(operands, shape, sms)])


def layout_launches(operands: Operands, shape: LayoutShape, sms: int, prefix: str = "") -> Phase:
    """From "topk_idx" to "counts" and "token_in_rank", whose names have the `prefix`."""
    ids = operands.given["topk_idx"]
    (rows, columns), data = ids.shape, operands.input("topk_idx", any_offset=True)
    counts = operands.output(f"{prefix}counts", ArraySpec((shape.num_counts,), "int32"))
    in_rank = operands.output(f"{prefix}token_in_rank", ArraySpec((rows, shape.num_ranks), "bool"))
    clear, count = layout_kernels(shape)
    counting = count.launch(
        max(1, min(sms, rows // _FEWEST_TOKENS_A_BLOCK)),
        ids=Tokens(rows, 0, 0, data, ids.dtype == "int64", columns=columns).routing["ids"],
        counts=counts,
        token_in_rank=in_rank,
    )
    return [clear.launch(1, counts=counts, size=shape.num_counts), counting]


def split_counts(counts: Any, num_experts: int, num_ranks: int) -> dict[str, Any]:
    first_node = num_experts + num_ranks
    return {
        "tokens_per_expert": counts[:num_experts],
        "tokens_per_rank": counts[num_experts:first_node],
        "tokens_per_node": counts[first_node:],
    }


LAYOUT = Operation(plan_layout, ("topk_idx", "counts", "token_in_rank"))
