"""Checks the arguments of a dispatch or a combine, and makes its plan.

Nothing here knows an array's address, so a plan serves every call with the same shapes.
"""

from collections.abc import Mapping

from .checks import check_array
from .direct import DirectMemory
from .exchange import Planner, Sums, Tokens
from .formats import RESULT_FIELDS, ArraySpec, Options, ResultFormat, result_arrays
from .plans import Description, Operands, Operation, Plan
from .structs import Address, Argument

Given = Mapping[str, Description]


def plan_dispatch(
    given: Given,
    planner: Planner,
    options: Options,
    repeats: tuple[ResultFormat, int] | None = None,
    out: ResultFormat | None = None,
    direct: DirectMemory | None = None,
    zero_unused: bool = False,
    only_counts: bool = False,
    is_split: bool = False,
) -> Plan:
    """`repeats` has the format and the tokens of `handle`, and `out` and `direct` are of `out`.

    A plan that `only_counts` has no result but the handle: `plan_sized_receive` follows it.
    """
    geometry, operands = planner.geometry, Operands(given)
    x, like = operands.required("x"), repeats[0] if repeats else out
    rows = None if like is None else like.rows
    form = Options(*options).choose(geometry, planner.rank, x, given.get("scales"), rows)
    tokens = _check_tokens(operands, planner, repeats)
    if out is not None and out != form:
        raise ValueError(f"out must have this call's format, {form}, got {out}")
    arrays = {} if only_counts else _result(operands, planner, form, is_given=out is not None)
    routing = operands.output("out.handle", planner.handle_spec)
    path = planner.path(
        "dispatch", form.rows.layout, tokens=tokens.rows, is_direct=bool(direct), is_split=is_split
    )
    steps = planner.dispatch(path, form, tokens, arrays, routing, direct, zero_unused)
    return Plan(operands, *steps, path, form, tokens.rows)


def plan_sized_receive(
    given: Given, planner: Planner, form: ResultFormat, zero_unused: bool
) -> Plan:
    """The end of a dispatch with `sync=True`, once the host knows the result's size."""
    operands = Operands(given)
    path = planner.path("dispatch", form.rows.layout)
    signature = planner.dispatch_signature(path, form, None, operands.input("handle"))
    arrays = _result(operands, planner, form, is_given=False)
    routing = operands.output("out.handle", planner.handle_spec)
    receive = planner.dispatch_receive(path, form, arrays, routing, signature, zero_unused)
    return Plan(operands, [], [[receive]], form=form)


def plan_combine(
    given: Given,
    planner: Planner,
    form: ResultFormat,
    count: int,
    direct: DirectMemory | None = None,
    weighted: bool = True,
    is_split: bool = False,
) -> Plan:
    """`form` and `count` are the handle's, and `direct` is the result whose own y this is."""
    geometry, rows, operands = planner.geometry, form.rows, Operands(given)
    path = planner.path("combine", rows.layout, is_direct=bool(direct), is_split=is_split)
    shape = (rows.capacity,) if len(operands.required("y").shape) == 2 else rows.shape
    y = operands.input("y", (*shape, geometry.hidden), (geometry.dtype,))

    if "topk_weights" in given and not path.exact:
        raise ValueError(
            "topk_weights must go to dispatch; combine takes them only with "
            "reduction='exact', in the expert and batched layouts"
        )
    if "topk_weights" in given and not weighted:
        raise ValueError("topk_weights must be None with weighted=False")
    weights = operands.input("topk_weights", (count, geometry.top_k), ("float32",), any_offset=True)
    tokens = ArraySpec((count, geometry.hidden), geometry.dtype)
    biases = [operands.input(name, tokens.shape, (tokens.dtype,)) for name in ("bias", "bias[1]")]
    sums = Sums(count, operands.output("out", tokens), biases, weights, weighted)
    steps = planner.combine(path, rows, y, sums, _handle(operands, planner), direct, is_split)
    return Plan(operands, *steps, path)


def plan_combine_weights(given: Given, planner: Planner, form: ResultFormat, count: int) -> Plan:
    geometry, operands = planner.geometry, Operands(given)
    like = result_arrays(geometry, planner.rank, form)["topk_weights"]
    operands.required("values")
    values = operands.input("values", like.shape, (like.dtype,), any_offset=True)
    out = operands.output("out", ArraySpec((count, geometry.top_k), "float32"))
    steps = planner.combine_weights(form.rows, values, count, out, _handle(operands, planner))
    return Plan(operands, *steps, planner.path("combine_weights", form.rows.layout))


def _handle(operands: Operands, planner: Planner) -> Address:
    operands.required("handle")
    return operands.input("handle", planner.handle_spec.shape, (planner.handle_spec.dtype,))


def _check_tokens(
    operands: Operands, planner: Planner, repeats: tuple[ResultFormat, int] | None
) -> Tokens:
    geometry, given = planner.geometry, operands.given
    count = given["x"].shape[0]
    if count > geometry.max_tokens:
        raise ValueError(f"x must have at most max_tokens={geometry.max_tokens} rows, got {count}")
    x, scales, choices = operands.input("x"), operands.input("scales"), (count, geometry.top_k)
    ids = operands.input("topk_idx", choices, ("int32", "int64"), any_offset=True)
    weights = operands.input("topk_weights", choices, ("float32",), any_offset=True)
    if live := given.get("num_tokens"):
        check_array("num_tokens", live._replace(shape=live.shape or (1,)), (1,), ("int32",))
    live_count = operands.input("num_tokens", any_offset=True)

    if repeats is None:
        if not ids:
            raise TypeError("dispatch needs topk_idx or handle, got neither")
        wide = given["topk_idx"].dtype == "int64"
        return Tokens(count, x, scales, ids, wide, weights, live_count)
    if ids or live_count:
        raise ValueError("topk_idx and num_tokens must be None with handle, which has both")
    if count != repeats[1]:
        raise ValueError(f"x must have the handle's {repeats[1]} rows, got {count}")
    return Tokens.routed_as(geometry, _handle(operands, planner), count, x, scales, weights)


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


_DISPATCH_ARRAYS = (
    *("x", "topk_idx", "topk_weights", "scales", "num_tokens", "handle", "out.handle"),
    *(f"out.{field}" for field in RESULT_FIELDS),
)
DISPATCH = Operation(plan_dispatch, _DISPATCH_ARRAYS)
SIZED_RECEIVE = Operation(plan_sized_receive, _DISPATCH_ARRAYS)
COMBINE = Operation(plan_combine, ("y", "topk_weights", "bias", "bias[1]", "handle", "out"))
COMBINE_WEIGHTS = Operation(plan_combine_weights, ("values", "handle", "out"))
