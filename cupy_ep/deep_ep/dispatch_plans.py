"""Checks the arrays of DeepEP's dispatches and plans them, once for each set of shapes."""

from __future__ import annotations

import math
from dataclasses import replace

from ..plan.calls import KEPT_INPUTS, Given, checked_handle, dispatch_to, rest_of_dispatch
from ..plan.checks import check_array, check_integer
from ..plan.codes import Phase, Zeroing
from ..plan.exchange import TOTALS, Destination, Labels, Planner
from ..plan.formats import ArraySpec, Payload, ResultFormat
from ..plan.kernels import Launch
from ..plan.layout import LayoutShape, layout_launches
from ..plan.plans import Description, Operands, Operation, Plan
from ..plan.sizes import (
    ITEM_BYTES,
    MAX_HIDDEN,
    VECTOR_BYTES,
    Geometry,
    ceil_div,
    round_up,
)
from ..plan.steps import Schedule
from ..plan.structs import Address, Argument
from ..plan.tokens import Tokens
from .routes import WAITS, Request, Route, Size, checked_hidden, choose_route, planner_for, timed

_TILE_ROWS, _TILE_CHANNELS = 128, 64  # Of NVFP4's scales.
_PER_EXPERT, _IN_RANK = "num_tokens_per_expert", "is_token_in_rank"
LOAD = "cumulative_local_expert_recv_stats"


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
    route = choose_route(given, arena, request, repeats, size)
    planner = planner_for(arena, route, hidden, dtype, False, request.num_sms)
    tokens = _tokens(operands, planner, request, repeats)
    preparing: list[Launch] = []
    if _IN_RANK in given:
        tokens, preparing = _from_ranks(operands, planner, tokens)
    elif counted and request.keeps_repeats:
        tokens, preparing = _with_repeats_counted(operands, planner, tokens, request.num_sms or 1)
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
    plan = plan._replace(sends=[preparing, *plan.sends], form=route)
    return timed(plan, operands, planner, Phase.DISPATCH, kilohertz)


def _from_ranks(
    operands: Operands, planner: Planner, tokens: Tokens
) -> tuple[Tokens, list[Launch]]:
    """Tokens that name ranks get ids, and keep the caller's counts."""
    given, geometry = operands.given, planner.geometry
    in_rank = operands.input(
        _IN_RANK, (tokens.rows, geometry.num_ranks), ("bool",), any_offset=True
    )
    counts = operands.input(
        _PER_EXPERT, (geometry.num_experts,), ("int32", "int64"), any_offset=True
    )
    are_wide = bool(counts) and given[_PER_EXPERT].dtype == "int64"
    ids = operands.output("kept.topk_idx", ArraySpec((tokens.rows, geometry.top_k), "int32"))
    kernel, fields = planner.plain_kernel("choose_ranks"), {"ids": ids, "rows": tokens.rows}
    blocks = ceil_div(tokens.rows + 1, kernel.threads)
    choosing = kernel.launch(blocks, self=planner.endpoint, token_in_rank=in_rank, **fields)
    tokens = tokens._replace(
        ids=ids, columns=geometry.top_k, counts=counts, counts_are_wide=are_wide
    )
    return tokens, [choosing]


def _with_repeats_counted(
    operands: Operands, planner: Planner, tokens: Tokens, sms: int
) -> tuple[Tokens, list[Launch]]:
    geometry = planner.geometry
    shape = LayoutShape(
        geometry.num_ranks, geometry.num_experts, geometry.top_k, geometry.nodes.size, True
    )
    launches = layout_launches(operands, shape, sms, "kept.")
    return tokens._replace(counts=Argument("kept.counts")), launches


def _payload(operands: Operands, arena: Geometry, request: Request) -> tuple[Payload, int, str]:
    """With the hidden size and the dtype of a shape whose slots hold it."""
    x = operands.required("x")
    if request.layout == "batched":
        check_array("x", x, (None, None), ("bfloat16",))
    if request.cast is not None:
        is_nvfp4 = request.cast == "nvfp4"
        shape = replace(arena, hidden=checked_hidden(x.shape[1], _TILE_CHANNELS if is_nvfp4 else 8))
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


def _tokens(
    operands: Operands, planner: Planner, request: Request, repeats: Route | None
) -> Tokens:
    tokens = Tokens.checked(operands, planner.geometry)._replace(
        keep_repeats=request.keeps_repeats, global_scale_on_gpu=_global_scale(operands)
    )
    if tokens.weights and tokens.rows:
        shape = tokens.rows, repeats.own_columns if repeats else tokens.columns
        check_array("topk_weights", operands.given["topk_weights"], shape, ("float32",))
    if repeats is None:
        return tokens
    handle = checked_handle(operands, planner, repeats.rows)
    return tokens.routed_as(handle, planner.handle_offsets, repeats.top_k)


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


DISPATCH = Operation(
    plan_dispatch,
    (
        *("x", "scales", "topk_idx", "topk_weights", "global_scale", "handle"),
        *(_PER_EXPERT, _IN_RANK, LOAD, WAITS[Phase.DISPATCH]),
        *(
            f"kept.{name}"
            for name in (*KEPT_INPUTS, "topk_idx", "counts", "token_in_rank", "handle")
        ),
        *(f"out.{name}" for name in ("handle", "x", "scales", "counts", "source", "topk_idx")),
        *(f"out.{name}" for name in ("topk_weights", *TOTALS[1:])),
    ),
)
