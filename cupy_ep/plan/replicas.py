"""A placement's table on the GPU, and the launch that turns expert ids into slots."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .checks import check_array, check_integer
from .formats import ArraySpec
from .kernels import Kernel, Launch
from .plans import Description, Operands, Operation, Plan
from .sizes import MAX_TOP_K, ceil_div
from .structs import Address
from .tokens import Tokens

ASSIGN_SLOTS = Kernel("assign_slots", {"kThreads": 256})
_MAX_ROWS = 1 << 25  # So that every id's index fits in 31 bits.


def table_of(experts: Any) -> Any:
    """For the expert in each slot, as int32: see Replicas in replicas.cuh."""
    copies, slots = np.bincount(experts), np.argsort(experts, kind="stable")
    firsts = np.cumsum(copies) - copies
    of_expert = copies << 16 | np.where(copies == 1, slots[firsts], firsts)
    return np.concatenate([of_expert, slots]).astype(np.int32)


class Replicas(NamedTuple):
    """With no `table`, each expert is its own slot."""

    num_experts: int = 0
    num_slots: int = 0
    table: Address = 0
    load: Address = 0
    rank: int = 0

    def for_tokens(self, tokens: Tokens) -> dict[str, Any]:
        return {
            "of_expert": self.table,
            "slots": self.table + 4 * self.num_experts,
            "load": self.load,
            "live_count": tokens.live_count,
            "first": tokens.first,
            "rank": self.rank,
        }

    def assign(self, tokens: Tokens, top_k: int, out: Address) -> list[Launch]:
        launch = ASSIGN_SLOTS.launch(
            ceil_div(tokens.rows * top_k, ASSIGN_SLOTS.threads),
            replicas=self.for_tokens(tokens),
            ids=tokens.ids,
            out=out,
            are_wide=tokens.ids_are_wide,
            rows=tokens.rows,
            top_k=top_k,
            num_experts=self.num_experts,
            num_slots=self.num_slots,
        )
        return [launch] if tokens.rows else []


def plan_assign(given: Mapping[str, Description], num_experts: int, rank: int) -> Plan:
    operands = Operands(given)
    check_array("topk_idx", ids := operands.required("topk_idx"), (None, None), ("int32", "int64"))
    rows = check_integer("topk_idx's rows", ids.shape[0], 0, _MAX_ROWS)
    top_k = check_integer("topk_idx's columns", ids.shape[1], 1, MAX_TOP_K)
    tokens = Tokens(rows, 0, 0, operands.input("topk_idx", any_offset=True), ids.dtype == "int64")
    num_slots = given["table"].shape[0] - num_experts
    replicas = Replicas(num_experts, num_slots, operands.input("table"), rank=rank)
    out = operands.output("out", ArraySpec(ids.shape, "int32"))
    return Plan(operands, [replicas.assign(tokens, top_k, out)])


ASSIGN = Operation(plan_assign, ("topk_idx", "table", "out"))
