"""The exchange and its backward pass as functions of arrays and constants, for the compilers.

A compiled program has no Buffer and no Handle: only their names, their arrays and their shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .buffer import Buffer
from .calls import executor
from .calls.call import Allocator, Call
from .calls.handles import check_handle, tokens_in
from .compilers import find
from .plan.formats import ArraySpec, Options, Payload, ResultFormat, Rows, result_arrays
from .plan.plans import Operation
from .plan.router import ROUTER_ARRAYS, Rule
from .plan.rows import WEIGH_GRADIENTS, WIDEN_ROWS
from .results import Dispatched, Handle, HandleFacts
from .router import route_by
from .runtime.submission import Submission


class Site(NamedTuple):
    """Where a framework has a call run, and whose memory it uses.

    Attributes:
        lend: From an array or None to what a call gets in its place.
    """

    allocator: Allocator
    stream: int | None = None
    lend: Callable[[Any], Any] = lambda array: array


class Routed(NamedTuple):
    """All that a handle knows besides its array. Under a compiler the numbers may be symbols."""

    buffer: str
    layout: str
    alignment: int
    capacity: int
    tokens: int

    @classmethod
    def of(cls, buffer: Buffer, handle: Handle, is_traced: bool) -> Routed:
        check_handle("handle", handle, buffer._endpoint)
        tokens, rows = handle.facts.num_tokens, handle.facts.form.rows
        if tokens is None or (not is_traced and (handle._unseen or handle._latest != tokens)):
            with Submission(buffer._endpoint.gpu, "cupy_ep.combine", None) as work:
                tokens = tokens_in(handle, buffer._endpoint, work, None)
        return cls(name_of(buffer), rows.layout, rows.alignment, rows.capacity, tokens)

    def open(self, array: Any) -> tuple[Buffer, Handle]:
        buffer = buffer_named(self.buffer)
        return buffer, new_handle(buffer, array, self.rows, self.tokens)

    @property
    def rows(self) -> Rows:
        if self.layout != "batched":
            return Rows(self.layout, self.alignment, (self.capacity,), self.capacity)
        endpoint = find(self.buffer)
        return Rows.choose(endpoint.geometry, endpoint.rank, self.layout, 1, None)


def name_of(buffer: Buffer) -> str:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"buffer must be a Buffer, got {type(buffer).__name__}")
    return buffer._endpoint.name


def buffer_named(name: str) -> Buffer:
    return Buffer._around(find(name))


def new_handle(buffer: Buffer, array: Any, rows: Rows, tokens: int) -> Handle:
    dtype = buffer._endpoint.geometry.dtype
    form = ResultFormat(Payload(dtype, buffer.config.hidden), rows)
    return Handle(array, HandleFacts(buffer._endpoint.identity, form, tokens, None, dtype))


def result_specs(
    buffer: str, layout: str, alignment: int, capacity: int | None
) -> dict[str, ArraySpec]:
    """By the fields of a Dispatched, with "handle" for the handle's array."""
    endpoint = find(buffer)
    options = Options(layout, expert_alignment=alignment, capacity=capacity)
    form = options.choose(endpoint.geometry, endpoint.rank, None, None)
    handle = endpoint.planner.handle_spec(form.rows.capacity)
    return result_arrays(endpoint.geometry, endpoint.rank, form) | {"handle": handle}


def dispatch(site: Site, buffer: str, inputs: Sequence[Any], **options: Any) -> dict[str, Any]:
    """The arrays of `result_specs`. Unused rows are zero, and FP8 rows are widened again."""
    own, is_fp8 = buffer_named(buffer), options.get("quantize") is not None
    x, ids, weights = map(site.lend, inputs)
    got = own.dispatch(x, ids, weights, zero_unused=not is_fp8, **options, **_at(site))
    arrays = vars(got) | {"handle": got.handle.array}
    if is_fp8:
        given = got.x, got.scales, got.source
        arrays["x"] = _run(site, own, WIDEN_ROWS, given, own._endpoint.geometry.dtype)
    return arrays


def combine(site: Site, routed: Routed, y: Any, handle: Any, weighted: bool) -> Any:
    buffer, handle = routed.open(site.lend(handle))
    return buffer.combine(site.lend(y), handle, weighted=weighted, **_at(site))


def combine_weights(site: Site, routed: Routed, values: Any, handle: Any) -> Any:
    buffer, handle = routed.open(site.lend(handle))
    return buffer.combine_weights(site.lend(values), handle, **_at(site))


def combine_backward(
    site: Site, routed: Routed, of_out: Any, y: Any, handle: Any, weighted: bool
) -> tuple[Any, Any]:
    """The gradients of y, and of the rows' weights unless `y` is None. `y` has the rows' shape."""
    buffer, handle = routed.open(site.lend(handle))
    back: Dispatched = buffer.dispatch(
        site.lend(of_out), handle=handle, zero_unused=True, **_at(site)
    )
    if not weighted:
        return back.x, None
    return back.x, _run(site, buffer, WEIGH_GRADIENTS, (back.x, y, back.source, back.topk_weights))


def route(site: Site, router: str, rule: Rule, x: Any, weights: Sequence[Any]) -> tuple[Any, Any]:
    """Of the `weights`, those that are None come from the named `router`, if there is one."""
    own = [getattr(find(router), name) if router else None for name in ROUTER_ARRAYS]
    return route_by(rule, site.lend(x), _merged(site, weights, own), None, **_at(site))


def moe(site: Site, layer: str, inputs: Sequence[Any], weights: Sequence[Any]) -> Any:
    """Of the `weights`, those that are None come from the named `layer`."""
    own = find(layer)
    lent = [*map(site.lend, inputs)]
    return own._run(lent, _merged(site, weights, own._weights), None, **_at(site))


def _merged(site: Site, given: Sequence[Any], own: Sequence[Any]) -> list[Any]:
    return [b if a is None else site.lend(a) for a, b in zip(given, own, strict=True)]


def _at(site: Site) -> dict[str, Any]:
    return {"allocator": site.allocator, "stream": site.stream}


def _run(
    site: Site, buffer: Buffer, operation: Operation, given: Sequence[Any], *facts: Any
) -> Any:
    """Returns the operation's last array, which is new."""
    gpu, arrays = buffer._endpoint.gpu, [*map(site.lend, given), None]
    with Submission(gpu, "cupy_ep.rows", site.stream, arrays[0]) as work:
        call = Call(work, operation, arrays, (gpu.sms, *facts), site.allocator)
        return executor.run(work, call)[-1]
