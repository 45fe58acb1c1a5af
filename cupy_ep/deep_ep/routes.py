"""What the plans of DeepEP's dispatch and combine share: a call's shape in its arena."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ..plan.builds import TAKE_WAITS
from ..plan.calls import Given
from ..plan.checks import check_array, check_integer
from ..plan.exchange import Planner
from ..plan.formats import MAX_ALIGNMENT, MAX_CAPACITY, ArraySpec, Rows
from ..plan.plans import Operands, Plan
from ..plan.sizes import (
    MAX_EXPERTS,
    MAX_HIDDEN,
    MAX_TOKENS,
    MAX_TOP_K,
    Geometry,
    experts_of,
    padded_top_k,
    round_up,
)

WAITS = "dispatch_wait_recv_cost_stats", "combine_wait_recv_cost_stats"


class Request(NamedTuple):
    """What a dispatch is asked for, besides its arrays.

    Attributes:
        outputs: The arrays that it makes besides the rows, their scales and the counts.
        top_k: The choices that the buffer was made for, or 0.
        capacity: The rows of the result; None for the worst case.
        cast: A scale format of FP8, "nvfp4", or None for rows that travel as they are.
        keeps_repeats: An expert that a token names twice arrives in both slots, and counts twice.
    """

    layout: str
    num_experts: int
    max_tokens: int
    outputs: tuple[str, ...]
    num_sms: int | None = None
    top_k: int = 0
    alignment: int = 1
    capacity: int | None = None
    cast: str | None = None
    scale_order: str = "row"
    zeroes_gaps: bool = False
    keeps_repeats: bool = False


class Route(NamedTuple):
    """What the host knows of a dispatch's handle. No row's width is among it."""

    num_experts: int
    top_k: int
    max_tokens: int
    tokens: int  # This rank's.
    own_columns: int  # The choices of each of those.
    columns: int  # The choices that the result has room for.
    rows: Rows


class Counted(NamedTuple):
    """See totals.cuh."""

    arrivals: int
    columns: int
    tokens_per_expert: list[int]


class Size(NamedTuple):
    capacity: int
    columns: int


def choose_route(
    given: Given, arena: Planner, request: Request, repeats: Route | None, size: Size | None
) -> Route:
    ranks, tokens = arena.geometry.num_ranks, given["x"].shape[0]
    limit = check_integer("the most tokens of a rank", request.max_tokens, 1, MAX_TOKENS)
    if tokens > limit:
        raise ValueError(
            f"x must have at most {limit} rows, the most tokens of a rank, got {tokens}"
        )
    if repeats is not None:
        if tokens != repeats.tokens:
            raise ValueError(f"x must have the handle's {repeats.tokens} rows, got {tokens}")
        return repeats._replace(
            rows=_rows(arena, request, repeats.num_experts, repeats.columns, None)
        )

    num_experts = check_integer("num_experts", request.num_experts, ranks, MAX_EXPERTS)
    own = min(ranks, MAX_TOP_K)
    if ids := given.get("topk_idx"):
        check_array("topk_idx", ids, (tokens, None), ("int32", "int64"))
        own = check_integer("topk_idx's columns", ids.shape[1], min(tokens, 1), MAX_TOP_K)
    # The columns of a rank that has no tokens say nothing of its peers'.
    own = own if tokens else request.top_k or own
    top_k, columns = padded_top_k(own, request.top_k), max(own, size.columns if size else 0)
    if not (tokens or size) and request.layout == "expert":
        columns = top_k
    rows = _rows(arena, request, num_experts, columns, size)
    return Route(num_experts, top_k, limit, tokens, own, columns, rows)


def _rows(
    arena: Planner, request: Request, num_experts: int, columns: int, size: Size | None
) -> Rows:
    ranks = arena.geometry.num_ranks
    alignment = check_integer("expert_alignment", request.alignment, 1, MAX_ALIGNMENT)
    experts, arrivals = len(experts_of(arena.rank, ranks, num_experts)), ranks * request.max_tokens
    shape: tuple[int, ...] = (arrivals,)
    if (capacity := size.capacity if size else request.capacity) is not None:
        shape = (capacity,)
    elif request.layout == "batched":
        shape = (experts, arrivals)
    elif request.layout == "expert":
        shape = (worst_case_rows(arrivals, columns, experts, alignment),)
    capacity = check_integer("the rows of the result", math.prod(shape), 0, MAX_CAPACITY)
    return Rows(request.layout, alignment if request.layout == "expert" else 1, shape, capacity)


def worst_case_rows(arrivals: int, columns: int, experts: int, alignment: int) -> int:
    """Of the expert layout, as V2 counts them."""
    return round_up(arrivals * min(columns, experts) + experts * (alignment - 1), alignment)


def planner_for(
    arena: Planner, route: Route, hidden: int, dtype: str, exact: bool, num_sms: int | None
) -> Planner:
    shape = _shape(arena.geometry, route.num_experts, route.top_k, hidden, dtype, exact)
    planner = arena.reshaped(shape, route.max_tokens, route.tokens)
    return (
        planner if num_sms is None else planner.narrowed(check_integer("num_sms", num_sms, 1, None))
    )


@lru_cache(maxsize=256)
def _shape(
    arena: Geometry, num_experts: int, top_k: int, hidden: int, dtype: str, exact: bool
) -> Geometry:
    assert arena.arena is not None
    shape = replace(arena, num_experts=num_experts, top_k=top_k, hidden=hidden, dtype=dtype)
    if not (shape := replace(shape, exact=exact).in_arena(arena.arena)).window:
        raise ValueError(
            f"this buffer has too few bytes for rows of {shape.row_bytes}: make it with those of "
            "the size hint"
        )
    return shape


def checked_hidden(hidden: int, step: int) -> int:
    if check_integer("x's columns", hidden, 1, MAX_HIDDEN) % step:
        raise ValueError(f"x must have a multiple of {step} columns, got {hidden}")
    return hidden


def timed(plan: Plan, operands: Operands, planner: Planner, phase: int, kilohertz: int) -> Plan:
    """With the cycles that it waits for each peer added to the caller's, if there are any."""
    geometry, name = planner.geometry, WAITS[phase]
    if not (cycles := operands.updated(name, ArraySpec((geometry.num_ranks,), "int64"))):
        return plan
    first = geometry.buffer_offsets["statistics"] + 8 * geometry.num_ranks * phase
    fields = {"wait_ns": planner.endpoint["state"] + first, "ranks": geometry.num_ranks}
    drop, add = (
        TAKE_WAITS.launch(1, cycles=to, kilohertz=kilohertz, **fields) for to in (0, cycles)
    )
    return plan._replace(sends=[[drop], *plan.sends], receives=[*plan.receives, [add]])
