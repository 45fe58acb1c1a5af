"""Checks the arrays of DeepEP's calls and makes their plans, once for each set of shapes."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ..plan import calls
from ..plan.builds import TAKE_WAITS
from ..plan.calls import KEPT_INPUTS, Given, checked_handle, dispatch_to, rest_of_dispatch
from ..plan.checks import check_array, check_integer
from ..plan.codes import Phase, Zeroing
from ..plan.exchange import TOTALS, Destination, Labels, Planner
from ..plan.formats import MAX_ALIGNMENT, MAX_CAPACITY, ArraySpec, Payload, ResultFormat, Rows
from ..plan.plans import Description, Operands, Operation, Plan
from ..plan.sizes import (
    ITEM_BYTES,
    MAX_EXPERTS,
    MAX_HIDDEN,
    MAX_TOKENS,
    MAX_TOP_K,
    TOKEN_DTYPES,
    VECTOR_BYTES,
    Geometry,
    ceil_div,
    experts_of,
    round_up,
)
from ..plan.steps import WHOLE_CALL, Schedule
from ..plan.structs import Address
from ..plan.tokens import Tokens
from .sizing import padded_top_k

_TILE_ROWS, _TILE_CHANNELS = 128, 64  # Of NVFP4's scales.


class Request(NamedTuple):
    """What a dispatch is asked for, besides its arrays.

    Attributes:
        num_experts: None for as many as "num_tokens_per_expert" has.
        outputs: The arrays that it makes besides the rows, their scales and the counts.
        top_k: The choices that the buffer was made for, or 0.
        capacity: The rows of the result; None for the worst case.
        cast: A scale format of FP8, "nvfp4", or None for rows that travel as they are.
    """

    layout: str
    num_experts: int | None
    max_tokens: int
    outputs: tuple[str, ...]
    num_sms: int | None = None
    top_k: int = 0
    alignment: int = 1
    capacity: int | None = None
    cast: str | None = None
    scale_order: str = "row"
    zeroes_gaps: bool = False


class Route(NamedTuple):
    """What the host knows of a dispatch's handle. No row's width is among it."""

    num_experts: int
    top_k: int
    max_tokens: int
    tokens: int  # This rank's.
    columns: int  # The choices of a token, as the caller sees them.
    rows: Rows


class Counted(NamedTuple):
    """See totals.cuh."""

    arrivals: int
    columns: int
    tokens_per_expert: list[int]


class Size(NamedTuple):
    capacity: int
    columns: int


def plan_dispatch(
    given: Given,
    arena: Planner,
    request: Request,
    repeats: Route | None,
    schedule: Schedule,
    kilohertz: int,
    counted: int = 0,
    size: Size | None = None,
) -> Plan:
    """With the address of a `counted` it stops when it has filled that in. One with the `size` that
    the host has made of it goes on from there."""
    operands = Operands(given)
    payload, hidden, dtype = _payload(operands, arena.geometry, request)
    route = _route(operands, arena, request, repeats, size)
    planner = _planner(arena, route, hidden, dtype, False, request.num_sms)
    tokens = _tokens(operands, planner, route, repeats)
    form = ResultFormat(payload, route.rows, request.scale_order)
    if request.cast is None:
        form.check()
    arrays = {} if counted else _result(operands, planner, request, form, route.columns)
    handle = operands.output("out.handle", planner.handle_spec(route.rows.capacity * (not counted)))
    are_wide = "topk_idx" not in given or given["topk_idx"].dtype == "int64"
    labels = Labels(route.columns, are_wide, request.alignment, counted)
    zeroing = Zeroing.GAPS if request.zeroes_gaps else Zeroing.NO_ROWS
    to = Destination(form, arrays, handle, zeroing, labels=labels)
    if size is not None:
        return rest_of_dispatch(to, tokens, operands, planner, schedule)._replace(form=route)

    plan = dispatch_to(to, tokens, operands, planner, schedule)
    is_cut = schedule.is_split or counted != 0
    plan = plan._replace(spare_kernels=planner.kernels_for_any_length(is_cut))
    if "kept.topk_idx" in operands:
        kernel, in_rank = (
            planner.plain_kernel("choose_ranks"),
            operands.input(_IN_RANK, any_offset=True),
        )
        blocks = ceil_div(route.tokens + 1, kernel.threads)
        fields = {"token_in_rank": in_rank, "ids": tokens.ids, "rows": route.tokens}
        choosing = kernel.launch(blocks, self=planner.endpoint, **fields)
        plan = plan._replace(sends=[[choosing], *plan.sends])
    return _timed(plan, operands, planner, Phase.DISPATCH, kilohertz)._replace(form=route)


def plan_combine(
    given: Given,
    arena: Planner,
    route: Route,
    exact: bool,
    sums_ranks: bool,
    num_sms: int | None,
    schedule: Schedule,
    kilohertz: int,
) -> Plan:
    """It is weighted if it has "topk_weights". Any "values" go home in an exchange of their own."""
    if (y := given.get("y")) is None:
        raise TypeError("x must be a GPU array, got None")
    rows = route.rows
    check_array(
        "x", y, (*(rows.shape if len(y.shape) != 2 else (rows.capacity,)), None), TOKEN_DTYPES
    )
    hidden = _checked_hidden(y.shape[-1], 8)
    planner = _planner(arena, route, hidden, y.dtype, exact and rows.layout != "rank", num_sms)
    weighted = rows.layout == "batched"
    for name in ("topk_idx", "topk_weights") if weighted else ():
        columns = route.columns if route.tokens else None
        dtypes = ("int32", "int64") if name == "topk_idx" else ("float32",)
        check_array(name, Operands(given).required(name), (route.tokens, columns), dtypes)
    form = ResultFormat(Payload(y.dtype, hidden), rows)
    plan = calls.plan_combine(given, planner, form, route.tokens, None, weighted, schedule)
    operands = plan.operands
    assert isinstance(operands, Operands)
    plan = plan._replace(spare_kernels=[*planner.counterparts] * schedule.is_split)
    if "values" in given:
        by_rank = rows.layout == "rank"
        shape = (rows.capacity, None) if by_rank else (rows.capacity,)
        check_array("topk_weights", given["values"], shape, ("float32",))
        columns = given["values"].shape[1] if by_rank else route.columns
        check_integer("topk_weights' columns", columns, 0, route.top_k)
        homeward = planner.combine_weights(
            *(schedule, planner.path("combine_weights", rows.layout), rows),
            operands.input("values", any_offset=True),
            route.tokens,
            operands.output("out.values", ArraySpec((route.tokens, columns), "float32")),
            checked_handle(operands, planner, rows),
            columns,
            sums_ranks,
        )
        plan = plan._replace(receives=[*plan.receives, *homeward])
    return _timed(plan, operands, planner, Phase.COMBINE, kilohertz)


def plan_refusal(given: Given, arena: Planner) -> Plan:
    """A dispatch of no tokens, with a signature that no other call has."""
    operands, geometry = Operands(given), arena.geometry
    planner = arena.reshaped(geometry, 1, 0)
    form = ResultFormat(Payload(geometry.dtype, geometry.hidden), Rows("rank", 1, (0,), 0))
    counts = operands.output("out.counts", ArraySpec((1,), "int32"))
    handle = operands.output("out.handle", planner.handle_spec(0))
    to = Destination(form, {"counts": counts}, handle, Zeroing.NO_ROWS, agreed=(-1,))
    return dispatch_to(to, Tokens(0, 0, 0), operands, planner, WHOLE_CALL)


def plan_mask_edit(given: Given, arena: Planner, twin: Planner, edit: int, rank: int) -> Plan:
    operands, spec = Operands(given), ArraySpec((arena.geometry.num_ranks,), "int32")
    fields = {"edit": edit, "rank": rank, "mask": operands.updated("mask_status", spec)}
    kernel = arena.plain_kernel("edit_masks")
    return Plan(operands, [[kernel.launch(1, self=arena.endpoint, twin=twin.endpoint, **fields)]])


def worst_case_rows(arrivals: int, columns: int, experts: int, alignment: int) -> int:
    """Of the expert layout, as V2 counts them."""
    return round_up(arrivals * min(columns, experts) + experts * (alignment - 1), alignment)


def _planner(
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


def _checked_hidden(hidden: int, step: int) -> int:
    if check_integer("x's columns", hidden, 1, MAX_HIDDEN) % step:
        raise ValueError(f"x must have a multiple of {step} columns, got {hidden}")
    return hidden


def _payload(operands: Operands, arena: Geometry, request: Request) -> tuple[Payload, int, str]:
    """With the hidden size and the dtype of a shape whose slots hold it."""
    x = operands.required("x")
    if request.layout == "batched":
        check_array("x", x, (None, None), ("bfloat16",))
    if request.cast is not None:
        is_nvfp4 = request.cast == "nvfp4"
        shape = replace(
            arena, hidden=_checked_hidden(x.shape[1], _TILE_CHANNELS if is_nvfp4 else 8)
        )
        cast = ("nvfp4", "float32") if is_nvfp4 else ("fp8", request.cast)
        return Payload.choose(shape, x, None, *cast), shape.hidden, shape.dtype
    payload = Payload(*_as_items("x", x, None))
    if scales := operands.given.get("scales"):
        payload = Payload(*payload[:2], *_as_items("x's scales", scales, x.shape[0]))
    nbytes = round_up(payload.row_bytes, 16) + payload.scale_bytes
    check_integer("the bytes of a row of x", nbytes, 1, 4 * MAX_HIDDEN)
    return payload, ceil_div(nbytes, 4), "float32"


def _as_items(name: str, array: Description, rows: int | None) -> tuple[str, int]:
    """The dtype and the width under which a matrix travels."""
    is_narrow = array.dtype.startswith(("float8_", "float4_"))
    check_array(name, array, (rows, None), (array.dtype,) if is_narrow else (*ITEM_BYTES,))
    width = check_integer(f"{name}'s columns", array.shape[1], 1, None)
    return array.dtype if array.dtype in ITEM_BYTES else "uint8", width


def _route(
    operands: Operands, arena: Planner, request: Request, repeats: Route | None, size: Size | None
) -> Route:
    given, ranks = operands.given, arena.geometry.num_ranks
    limit = check_integer("the most tokens of a rank", request.max_tokens, 1, MAX_TOKENS)
    if (tokens := given["x"].shape[0]) > limit:
        raise ValueError(
            f"x must have at most {limit} rows, the most tokens of a rank, got {tokens}"
        )
    if repeats is not None:
        if tokens != repeats.tokens:
            raise ValueError(f"x must have the handle's {repeats.tokens} rows, got {tokens}")
        num_experts, top_k, columns = repeats.num_experts, repeats.top_k, repeats.columns
    else:
        num_experts = _num_experts(given, request, ranks)
        columns = min(ranks, MAX_TOP_K)
        if "topk_idx" in given:
            check_array("topk_idx", given["topk_idx"], (tokens, None), ("int32", "int64"))
            columns = given["topk_idx"].shape[1]
            check_integer("topk_idx's columns", columns, min(tokens, 1), MAX_TOP_K)
        # The columns of a rank that has no tokens say nothing.
        columns = columns if tokens else request.top_k or columns
        top_k, columns = (
            padded_top_k(columns, request.top_k),
            max(columns, size.columns if size else 0),
        )

    alignment = check_integer("expert_alignment", request.alignment, 1, MAX_ALIGNMENT)
    experts = len(experts_of(arena.rank, ranks, num_experts))
    shape: tuple[int, ...] = (ranks * limit,)
    if size is not None or request.capacity is not None:
        shape = (size.capacity if size else request.capacity or 0,)
    elif request.layout == "batched":
        shape = (experts, *shape)
    elif request.layout == "expert":
        shape = (worst_case_rows(shape[0], columns, experts, alignment),)
    capacity = check_integer("the rows of the result", math.prod(shape), 0, MAX_CAPACITY)
    rows = Rows(request.layout, alignment if request.layout == "expert" else 1, shape, capacity)
    return Route(num_experts, top_k, limit, tokens, columns, rows)


def _num_experts(given: Given, request: Request, ranks: int) -> int:
    if request.num_experts is not None:
        return check_integer("num_experts", request.num_experts, ranks, MAX_EXPERTS)
    if _PER_EXPERT not in given:
        return ranks
    check_array(_PER_EXPERT, given[_PER_EXPERT], (None,), ("int32", "int64"))
    return check_integer(f"{_PER_EXPERT}'s length", given[_PER_EXPERT].shape[0], ranks, MAX_EXPERTS)


def _tokens(operands: Operands, planner: Planner, route: Route, repeats: Route | None) -> Tokens:
    given, geometry = operands.given, planner.geometry
    tokens = Tokens.checked(operands, geometry)._replace(
        keep_repeats=route.rows.layout == "rank",
        global_scale_on_gpu=_global_scale(operands),
    )
    columns = repeats.columns if repeats else tokens.columns
    if tokens.weights and tokens.rows:
        check_array("topk_weights", given["topk_weights"], (tokens.rows, columns), ("float32",))
    if repeats is not None:
        handle = checked_handle(operands, planner, repeats.rows)
        return tokens.routed_as(handle, planner.handle_offsets, route.top_k)
    if _PER_EXPERT in given:
        counts, dtype = operands.input(_PER_EXPERT, any_offset=True), given[_PER_EXPERT].dtype
        tokens = tokens._replace(counts=counts, counts_are_wide=dtype == "int64")
    if tokens.ids:
        return tokens
    check_array(_IN_RANK, operands.required(_IN_RANK), (tokens.rows, geometry.num_ranks), ("bool",))
    ids = operands.output("kept.topk_idx", ArraySpec((tokens.rows, route.top_k), "int32"))
    return tokens._replace(ids=ids, columns=route.top_k)


def _global_scale(operands: Operands) -> Address:
    """Only its first item counts: vLLM repeats that for each local expert."""
    if (scale := operands.given.get("global_scale")) is None:
        return 0
    check_array("x_global_scale", scale, scale.shape[:1], ("float32",))
    check_integer("x_global_scale's items", math.prod(scale.shape), 1, None)
    return operands.input("global_scale", any_offset=scale.nbytes < VECTOR_BYTES)


def _result(
    operands: Operands, planner: Planner, request: Request, form: ResultFormat, columns: int
) -> dict[str, Address]:
    payload, rows, ranks = form.payload, form.rows.shape, planner.geometry.num_ranks
    experts = len(planner.geometry.local_experts(planner.rank))
    ids = operands.given.get("topk_idx")
    choices = (*rows, columns) if request.layout == "rank" else rows
    specs = {
        "x": ArraySpec((*rows, payload.width), payload.dtype),
        "counts": ArraySpec((experts,), "int32"),
        "source": ArraySpec(rows, "int32"),
        "topk_idx": ArraySpec(choices, ids.dtype if ids else "int64"),
        "topk_weights": ArraySpec(choices, "float32"),
        "source_ends": ArraySpec((ranks,), "int32"),
        "source_matrix": ArraySpec((ranks, ranks), "int32"),
        "expert_ends": ArraySpec((experts,), "int32"),
        "source_runs": ArraySpec((experts, ranks), "int64"),
    }
    specs = {name: specs[name] for name in ("x", "counts", *request.outputs)}
    if form.scale_order == "tile":
        tiles = ceil_div(rows[1], _TILE_ROWS), payload.scale_width // 4
        specs["scales"] = ArraySpec((experts, *tiles, 32, 4, 4), "uint8")
    elif payload.scale_dtype:
        shape = (*rows, payload.scale_width)
        specs["scales"] = ArraySpec(shape, payload.scale_dtype, form.scale_column_stride)
    arrays = {name: operands.output(f"out.{name}", spec) for name, spec in specs.items()}
    return {**arrays, "load": operands.updated(LOAD, ArraySpec((experts,), "int32"))}


def _timed(plan: Plan, operands: Operands, planner: Planner, phase: int, kilohertz: int) -> Plan:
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


_PER_EXPERT, _IN_RANK = "num_tokens_per_expert", "is_token_in_rank"
LOAD = "cumulative_local_expert_recv_stats"
WAITS = "dispatch_wait_recv_cost_stats", "combine_wait_recv_cost_stats"

DISPATCH = Operation(
    plan_dispatch,
    (
        *("x", "scales", "topk_idx", "topk_weights", "global_scale", "handle"),
        *(_PER_EXPERT, _IN_RANK, LOAD, WAITS[Phase.DISPATCH]),
        *(f"kept.{name}" for name in (*KEPT_INPUTS, "topk_idx", "handle")),
        *(f"out.{name}" for name in ("handle", "x", "scales", "counts", "source", "topk_idx")),
        *(f"out.{name}" for name in ("topk_weights", *TOTALS[1:])),
    ),
)
COMBINE = Operation(
    plan_combine,
    (
        *("y", "handle", "topk_idx", "topk_weights", "bias", "bias[1]", "values"),
        *(WAITS[Phase.COMBINE], "kept.sums", "out", "out.values"),
    ),
)
REFUSAL = Operation(plan_refusal, ("out.counts", "out.handle"))
MASK_EDIT = Operation(plan_mask_edit, ("mask_status",))
