"""Checks the arguments of a dispatch or a combine, and makes its plan.

Nothing here knows an array's address, so a plan serves every call with the same shapes.
"""

from collections.abc import Mapping
from typing import Any

from .checks import check_choice
from .codes import Zeroing
from .direct import DirectMemory
from .exchange import Destination, Planner, Sums
from .formats import RESULT_FIELDS, ArraySpec, Options, ResultFormat, Rows, result_arrays
from .plans import Description, Operands, Operation, Plan
from .steps import ONLY_HEADERS, WHOLE_CALL, Schedule, Step
from .structs import Address, Argument
from .tokens import Tokens

Given = Mapping[str, Description]

# What the later steps of a long dispatch still read, and their fields in a Tokens.
KEPT_INPUTS = {"x": "x", "scales": "scales", "global_scale": "global_scale_on_gpu"}


def plan_dispatch(
    given: Given,
    planner: Planner,
    options: Options,
    repeats: tuple[ResultFormat, int] | None = None,
    out: ResultFormat | None = None,
    direct: DirectMemory | None = None,
    zero_unused: bool = False,
    only_counts: bool = False,
    schedule: Schedule = WHOLE_CALL,
    global_scale: float | None = None,
) -> Plan:
    """The plan of `Buffer.dispatch`.

    Args:
        repeats: The format and the number of tokens of `handle`, if the call repeats its routing.
        out, direct: The format of the caller's result, and its place in symmetric memory.
        only_counts: The plan sends the first tokens, and has no result but a handle without
            arrivals. `plan_sized_rest` follows it.
    """
    geometry, operands = planner.geometry, Operands(given)
    x, like = operands.required("x"), repeats[0] if repeats else out
    rows = None if like is None else like.rows
    form = Options(*options).choose(geometry, planner.rank, x, given.get("scales"), rows)
    tokens = _scaled(_check_tokens(operands, planner, repeats), operands, form, global_scale)
    if out is not None and out != form:
        raise ValueError(f"out must have this call's format, {form}, got {out}")
    arrays = {} if only_counts else _result(operands, planner, form, is_given=out is not None)
    handle = operands.output("out.handle", planner.handle_spec(form.rows.capacity * bool(arrays)))
    to = Destination(form, arrays, handle, _zeroing(zero_unused), direct)
    return dispatch_to(to, tokens, operands, planner, schedule)


def dispatch_to(
    to: Destination, tokens: Tokens, operands: Operands, planner: Planner, schedule: Schedule
) -> Plan:
    """Once the arguments are checked. If `to` has no arrays, `rest_of_dispatch` follows."""
    geometry, given, form, only_counts = planner.geometry, operands.given, to.form, not to.arrays
    path = planner.path(
        "dispatch", form.rows.layout, is_direct=bool(to.direct), is_split=schedule.is_split
    )
    first, rest = planner.dispatch_steps(schedule, path, form.payload, tokens.rows, only_counts)
    sends = planner.dispatch(schedule, path, first, tokens, to, opens=True, closes=not rest)
    sends[0][:0] = planner.number_tokens(tokens, to)

    if schedule.is_split and tokens.rows > geometry.window:
        # The caller may reuse the inputs before the wait, which sends most of them.
        kept: dict[str, Any] = {}
        for name, field in (pair for pair in KEPT_INPUTS.items() if pair[0] in given):
            nbytes = given[name].nbytes
            kept[field] = operands.output(f"kept.{name}", ArraySpec((nbytes,), "uint8"))
            sends[-1].append(planner.copy(kept[field], getattr(tokens, field), nbytes))
        tokens = tokens._replace(**kept)
    if only_counts:
        rest = [Step.receiving(ONLY_HEADERS, path.name == "forwarded")]
        if schedule.rounds:
            relays = [Step(relayed=ONLY_HEADERS)] if path.name == "forwarded" else []
            rest = [*relays, Step(received=ONLY_HEADERS)]
    receives = planner.dispatch(
        schedule, path, rest, tokens, to, opens=False, closes=not only_counts
    )
    return Plan(operands, sends, receives, path, form, tokens.rows)


def plan_sized_rest(
    given: Given,
    planner: Planner,
    form: ResultFormat,
    count: int,
    zero_unused: bool,
    schedule: Schedule,
    global_scale: float | None,
) -> Plan:
    """The end of a dispatch with `sync=True`, once the host knows the result's size."""
    operands = Operands(given)
    inputs: dict[str, Any] = {
        field: operands.input(name, any_offset=name == "global_scale")
        for name, field in KEPT_INPUTS.items()
    }
    tokens = Tokens(
        count, **inputs, repeated=operands.input("handle"), global_scale=global_scale or 1.0
    )
    arrays = _result(operands, planner, form, is_given=False)
    handle = operands.output("out.handle", planner.handle_spec(form.rows.capacity))
    to = Destination(form, arrays, handle, _zeroing(zero_unused))
    return rest_of_dispatch(to, tokens, operands, planner, schedule)


def rest_of_dispatch(
    to: Destination, tokens: Tokens, operands: Operands, planner: Planner, schedule: Schedule
) -> Plan:
    """The operand "kept.handle" is that of the launches which have counted the rows."""
    path = planner.path("dispatch", to.form.rows.layout)
    steps = planner.dispatch_steps(schedule, path, to.form.payload, tokens.rows, pauses=True)[1]
    phases = planner.dispatch(schedule, path, steps, tokens, to, opens=False, closes=True)
    sent_bytes = planner.handle_offsets["spans"]
    phases[0].insert(0, planner.copy(to.handle, operands.input("kept.handle"), sent_bytes))
    return Plan(operands, [], phases, form=to.form)


def plan_combine(
    given: Given,
    planner: Planner,
    form: ResultFormat,
    count: int,
    direct: DirectMemory | None = None,
    weighted: bool = True,
    schedule: Schedule = WHOLE_CALL,
    quantize: str | None = None,
) -> Plan:
    """`form` and `count` are the handle's, and `direct` is the result whose own y this is."""
    geometry, rows, operands = planner.geometry, form.rows, Operands(given)
    check_choice("quantize", quantize, (None, "fp8"))
    path = planner.path(
        "combine",
        rows.layout,
        is_direct=bool(direct),
        is_split=schedule.is_split,
        is_fp8=bool(quantize),
    )
    shape = (rows.capacity,) if len(operands.required("y").shape) == 2 else rows.shape
    y = operands.input("y", (*shape, geometry.hidden), (geometry.dtype,))

    if "topk_weights" in given and not path.exact:
        raise ValueError(
            "topk_weights must go to dispatch; combine takes them only with "
            "reduction='exact', in the expert and batched layouts"
        )
    if "topk_weights" in given and not weighted:
        raise ValueError("topk_weights must be None with weighted=False")
    choices = Tokens(count, 0, 0).with_choices(operands, geometry)
    tokens = ArraySpec((count, geometry.hidden), geometry.dtype)
    biases = [operands.input(name, tokens.shape, (tokens.dtype,)) for name in ("bias", "bias[1]")]
    out = operands.output("out", tokens)
    handle = checked_handle(operands, planner, rows)
    early_sums: Address = 0
    # Until the wait, the caller may still write the biases and read its `out`.
    is_in_use = any(biases) or "out" in given
    if schedule.is_split and count > geometry.window and is_in_use and not path.fetched:
        early_sums = operands.output("kept.sums", tokens._replace(dtype="float32"))
    row_weights = operands.input("row_weights", rows.shape, ("float32",), any_offset=True)
    copies, homeward = [], []
    if row_weights and path.exact:
        # The homes apply the weights, so those have to travel first.
        weights = operands.output("kept.weights", ArraySpec((count, geometry.top_k), "float32"))
        choices = choices._replace(weights=weights)
        way = planner.path("combine_weights", rows.layout)
        (homeward,) = planner.combine_weights(
            schedule, way, rows, row_weights, count, weights, handle
        )
    own = choices if choices.weights else None
    sums = Sums(
        count,
        out,
        biases,
        own,
        weighted,
        early_sums,
        is_fp8=bool(quantize),
        row_weights=row_weights,
    )
    if schedule.is_deferred and not path.fetched:
        kept = operands.output("kept.y", ArraySpec((given["y"].nbytes,), "uint8"))
        copies, y = [planner.copy(kept, y, given["y"].nbytes)], kept
    first, *rest = planner.combine(schedule, path, rows, y, sums, handle, direct)
    # After a copy of `y`, a long call's start is among the receives: see Half in combine.cu.
    joint = 1 if copies else 0
    return Plan(operands, [[*homeward, *copies, *first]], rest, path, tokens=count, joint=joint)


def plan_combine_weights(
    given: Given, planner: Planner, form: ResultFormat, count: int, schedule: Schedule = WHOLE_CALL
) -> Plan:
    geometry, operands = planner.geometry, Operands(given)
    like = result_arrays(geometry, planner.rank, form)["topk_weights"]
    operands.required("values")
    values = operands.input("values", like.shape, (like.dtype,), any_offset=True)
    out = operands.output("out", ArraySpec((count, geometry.top_k), "float32"))
    path = planner.path("combine_weights", form.rows.layout)
    handle = checked_handle(operands, planner, form.rows)
    phases = planner.combine_weights(schedule, path, form.rows, values, count, out, handle)
    return Plan(operands, phases[:1], phases[1:], path, tokens=count)


def checked_handle(operands: Operands, planner: Planner, rows: Rows) -> Address:
    operands.required("handle")
    spec = planner.handle_spec(rows.capacity)
    return operands.input("handle", spec.shape, (spec.dtype,))


def _check_tokens(
    operands: Operands, planner: Planner, repeats: tuple[ResultFormat, int] | None
) -> Tokens:
    tokens = Tokens.checked(operands, planner.geometry)
    if repeats is None:
        if not tokens.ids:
            raise TypeError("dispatch needs topk_idx or handle, got neither")
        return tokens
    if tokens.ids or tokens.live_count:
        raise ValueError("topk_idx and num_tokens must be None with handle, which has both")
    if tokens.rows != repeats[1]:
        raise ValueError(f"x must have the handle's {repeats[1]} rows, got {tokens.rows}")
    handle = checked_handle(operands, planner, repeats[0].rows)
    return tokens.routed_as(handle, planner.handle_offsets, planner.geometry.top_k)


def _zeroing(zero_unused: bool) -> int:
    return Zeroing.UNUSED_ROWS if zero_unused else Zeroing.GAPS


def _scaled(tokens: Tokens, operands: Operands, form: ResultFormat, number: float | None) -> Tokens:
    """With a global scale that is this `number`, or an array, or 1."""
    on_gpu = operands.scalar("global_scale", "float32")
    if (on_gpu or number) and form.payload.cast != "nvfp4":
        raise ValueError("global_scale needs quantize='nvfp4'")
    return tokens._replace(global_scale=number or 1.0, global_scale_on_gpu=on_gpu)


def _result(
    operands: Operands, planner: Planner, form: ResultFormat, *, is_given: bool
) -> dict[str, Argument]:
    specs = dict(result_arrays(planner.geometry, planner.rank, form))
    if is_given:
        # A result that a caller has put together may go without these.
        if "out.source_counts" not in operands.given:
            del specs["source_counts"]
        for field in (*specs, "handle"):
            operands.required(f"out.{field}")
    return {field: operands.output(f"out.{field}", spec) for field, spec in specs.items()}


# A "kept." array is scratch that the call allocates, for what its later launches still need.
_DISPATCH_ARRAYS = (
    *("x", "topk_idx", "topk_weights", "scales", "num_tokens", "global_scale"),
    *(f"kept.{name}" for name in KEPT_INPUTS),
    *("kept.handle", "handle", "out.handle"),
    *(f"out.{field}" for field in RESULT_FIELDS),
)
DISPATCH = Operation(plan_dispatch, _DISPATCH_ARRAYS)
SIZED_REST = Operation(plan_sized_rest, _DISPATCH_ARRAYS)
_COMBINE_INPUTS = ("y", "topk_weights", "row_weights", "bias", "bias[1]", "handle")
COMBINE = Operation(plan_combine, (*_COMBINE_INPUTS, "kept.y", "kept.sums", "kept.weights", "out"))
COMBINE_WEIGHTS = Operation(plan_combine_weights, ("values", "handle", "out"))
