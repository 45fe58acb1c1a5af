"""The plans of DeepEP's other calls: a combine, a refusal and an edit of the masks."""

from __future__ import annotations

from ..plan import calls
from ..plan.calls import Given, checked_handle, dispatch_to
from ..plan.checks import check_array, check_integer
from ..plan.codes import Phase, Zeroing
from ..plan.exchange import Destination, Planner
from ..plan.formats import ArraySpec, Payload, ResultFormat, Rows
from ..plan.plans import Operands, Operation, Plan
from ..plan.sizes import TOKEN_DTYPES
from ..plan.steps import WHOLE_CALL, Schedule
from ..plan.tokens import Tokens
from .routes import WAITS, Route, checked_hidden, planner_for, timed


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
    leading = (rows.capacity,) if len(y.shape) == 2 else rows.shape
    check_array("x", y, (*leading, None), TOKEN_DTYPES)
    hidden = checked_hidden(y.shape[-1], 8)
    planner = planner_for(arena, route, hidden, y.dtype, exact and rows.layout != "rank", num_sms)
    weighted = rows.layout == "batched"
    for name in ("topk_idx", "topk_weights") if weighted else ():
        columns = route.own_columns if route.tokens else None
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
        columns = given["values"].shape[1] if by_rank else route.own_columns
        check_integer("topk_weights' columns", columns, 0, route.top_k)
        homeward = planner.combine_weights(
            schedule,
            planner.path("combine_weights", rows.layout),
            rows,
            operands.input("values", any_offset=True),
            route.tokens,
            operands.output("out.values", ArraySpec((route.tokens, columns), "float32")),
            checked_handle(operands, planner, rows),
            columns,
            sums_ranks,
        )
        plan = plan._replace(receives=[*plan.receives, *homeward])
    return timed(plan, operands, planner, Phase.COMBINE, kilohertz)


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


COMBINE = Operation(
    plan_combine,
    (
        *("y", "handle", "topk_idx", "topk_weights", "bias", "bias[1]", "values"),
        *(WAITS[Phase.COMBINE], "kept.sums", "out", "out.values"),
    ),
)
REFUSAL = Operation(plan_refusal, ("out.counts", "out.handle"))
MASK_EDIT = Operation(plan_mask_edit, ("mask_status",))
