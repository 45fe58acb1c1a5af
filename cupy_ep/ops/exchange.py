"""The ops of the exchange and of its backward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..buffer import Buffer
from ..calls import executor
from ..calls.call import Call
from ..calls.combine import CombineCall
from ..calls.endpoint import Endpoint
from ..calls.handles import check_handle, tokens_in
from ..compilers import find, is_torch_compiling
from ..plan.calls import plan_combine, plan_combine_weights, plan_dispatch
from ..plan.checks import as_integer, check_choice, check_integer
from ..plan.formats import LAYOUTS, ArraySpec, Options, Payload, ResultFormat, Rows
from ..plan.plans import Operation
from ..plan.rows import WEIGH_GRADIENTS, WIDEN_ROWS
from ..results import Handle, HandleFacts
from ..runtime.submission import Submission
from .site import Results, Site, allocated_by, at, described, lent


@dataclass(frozen=True)
class Dispatch:
    """From `x`, `topk_idx` and `topk_weights`, the arrays of a Dispatched and of its handle.

    Unused rows are zero, and rows that are quantized on the way arrive in the buffer's dtype again.
    """

    buffer_name: str
    layout: str
    alignment: int
    capacity: int | None
    quantize: str | None = None
    sync: bool = False

    @classmethod
    def of(
        cls,
        buffer: Buffer,
        layout: str | None,
        expert_alignment: int | None,
        capacity: int | None,
        quantize: str | None = None,
        sync: bool = False,
    ) -> Dispatch:
        name, layout = _endpoint_of(buffer).name, "expert" if layout is None else layout
        check_choice("layout", layout, LAYOUTS)
        check_choice("quantize", quantize, (None, "fp8"))
        alignment = 1 if expert_alignment is None else expert_alignment
        alignment = check_integer("expert_alignment", alignment, 1, None)
        return cls(name, layout, alignment, as_integer("capacity", capacity), quantize, bool(sync))

    def results(self, x: Any = None, topk_idx: Any = None, topk_weights: Any = None) -> Results:
        """They do not depend on the arrays, which may therefore be left out."""
        if self.sync:
            raise ValueError("sync=True waits for the GPU, so it cannot be traced")
        endpoint = find(self.buffer_name)
        config = endpoint.config
        if x is None:
            x = ArraySpec((0, config.hidden), config.dtype)
            topk_idx = ArraySpec((0, config.top_k), "int32")
        given = described(x=x, topk_idx=topk_idx, topk_weights=topk_weights)
        new = allocated_by(plan_dispatch(given, endpoint.planner, Options(**self._options)))
        if not self.quantize:
            return new
        codes = {"codes" if name == "x" else name: spec for name, spec in new.items()}
        return codes | {"x": (new["x"][0], config.dtype)}

    def run(self, site: Site, x: Any, topk_idx: Any, topk_weights: Any) -> dict[str, Any]:
        buffer = _buffer_named(self.buffer_name)
        x, topk_idx, topk_weights = lent(site, x, topk_idx, topk_weights)
        options = self._options | at(site)
        got = buffer.dispatch(
            x, topk_idx, topk_weights, sync=self.sync, zero_unused=not self.quantize, **options
        )
        arrays = {name: array for name, array in vars(got).items() if array is not None}
        if self.quantize:
            quantized = got.x, got.scales, got.source
            arrays["x"] = _on_rows(site, buffer, WIDEN_ROWS, quantized, buffer.config.dtype)
        return arrays | {"handle": got.handle.array}

    def routing(self, x: Any, source: Any) -> Routing:
        """Of a run that had this `x`, and this `source` among its results."""
        rows = source.shape[0] * (source.shape[1] if self.layout == "batched" else 1)
        return Routing(self.buffer_name, self.layout, self.alignment, rows, x.shape[0])

    @property
    def _options(self) -> dict[str, Any]:
        rows = {"expert_alignment": self.alignment, "capacity": self.capacity}
        return {"layout": self.layout, "quantize": self.quantize, **rows}


class Routing(NamedTuple):
    """All that a handle knows besides its array. In a trace the last two may be symbols."""

    buffer_name: str
    layout: str
    alignment: int
    capacity: int
    tokens: int

    @classmethod
    def of(cls, buffer: Buffer, handle: Handle) -> Routing:
        check_handle("handle", handle, endpoint := _endpoint_of(buffer))
        tokens, rows = handle.facts.num_tokens, handle.facts.form.rows
        is_refilled = not is_torch_compiling() and (handle._unseen or handle._latest != tokens)
        if tokens is None or is_refilled:
            with Submission(endpoint.gpu, "cupy_ep.combine", None) as work:
                tokens = tokens_in(handle, endpoint, work, None)
        return cls(endpoint.name, rows.layout, rows.alignment, rows.capacity, tokens)

    def handle(self, buffer: Buffer, array: Any) -> Handle:
        endpoint, shape = buffer._endpoint, (self.capacity,)
        rows, config = Rows(self.layout, self.alignment, shape, self.capacity), endpoint.config
        if self.layout == "batched":
            rows = Rows.choose(endpoint.geometry, endpoint.rank, self.layout, 1, None)
        form = ResultFormat(Payload(config.dtype, config.hidden), rows)
        return Handle(array, HandleFacts(endpoint.identity, form, self.tokens, None, config.dtype))

    @property
    def buffer(self) -> Buffer:
        return _buffer_named(self.buffer_name)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the rows, without their channels."""
        return _form(self).rows.shape


@dataclass(frozen=True)
class Combine:
    """From `y`, the rows' float32 weights or None for a plain sum, and a handle's array, "out"."""

    routing: Routing

    def results(self, y: Any, weights: Any, handle: Any) -> Results:
        given = described(y=y, row_weights=weights, handle=handle)
        return allocated_by(
            plan_combine(given, *_facts(self.routing), weighted=weights is not None)
        )

    def run(self, site: Site, y: Any, weights: Any, handle: Any) -> dict[str, Any]:
        buffer, y, handle = _opened(site, self.routing, y, handle)
        options = None, None, None, weights is not None, None, at(site)["allocator"]
        arguments = y, handle, *options, *lent(site, weights)
        return {"out": buffer._call("cupy_ep.combine", CombineCall, arguments, site.stream, y)}


@dataclass(frozen=True)
class CombineWeights:
    """From `values` and a handle's array, "out"."""

    routing: Routing

    def results(self, values: Any, handle: Any) -> Results:
        given = described(values=values, handle=handle)
        return allocated_by(plan_combine_weights(given, *_facts(self.routing)))

    def run(self, site: Site, values: Any, handle: Any) -> dict[str, Any]:
        buffer, values, handle = _opened(site, self.routing, values, handle)
        return {"out": buffer.combine_weights(values, handle, **at(site))}


@dataclass(frozen=True)
class CombineBackward:
    """From the gradient of a Combine's "out" and its three arrays, with `y` in the rows' shape:
    "of_y", and "of_weights" unless `y` or the weights are None."""

    routing: Routing

    def results(self, of_out: Any, y: Any, weights: Any, handle: Any) -> Results:
        planner, *repeats = _facts(self.routing)
        plan = plan_dispatch(described(x=of_out, handle=handle), planner, Options(), (*repeats,))
        new = {"of_y" if name == "x" else name: spec for name, spec in allocated_by(plan).items()}
        if weights is not None and y is not None:
            new["of_weights"] = self.routing.shape, "float32"
        return new

    def run(self, site: Site, of_out: Any, y: Any, weights: Any, handle: Any) -> dict[str, Any]:
        buffer, of_out, handle = _opened(site, self.routing, of_out, handle)
        back = buffer.dispatch(of_out, handle=handle, zero_unused=True, **at(site))
        rows = back.x, y, back.source, weights
        of_weights = None if weights is None else _on_rows(site, buffer, WEIGH_GRADIENTS, rows)
        return {"of_y": back.x} | ({} if of_weights is None else {"of_weights": of_weights})


def _endpoint_of(buffer: Buffer) -> Endpoint:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"buffer must be a Buffer, got {type(buffer).__name__}")
    return buffer._endpoint


def _buffer_named(name: str) -> Buffer:
    return Buffer._around(find(name))


def _form(routing: Routing) -> ResultFormat:
    return routing.handle(routing.buffer, None).facts.form


def _facts(routing: Routing) -> tuple[Any, Any, Any]:
    """What a plan needs of a handle."""
    return find(routing.buffer_name).planner, _form(routing), routing.tokens


def _opened(site: Site, routing: Routing, array: Any, handle: Any) -> tuple[Buffer, Any, Handle]:
    buffer, (array, handle) = routing.buffer, lent(site, array, handle)
    return buffer, array, routing.handle(buffer, handle)


def _on_rows(
    site: Site, buffer: Buffer, operation: Operation, given: tuple[Any, ...], *facts: Any
) -> Any:
    """Returns the operation's last array, which is new."""
    gpu, arrays = buffer._endpoint.gpu, lent(site, *given, None)
    with Submission(gpu, "cupy_ep.rows", site.stream, arrays[0]) as work:
        call = Call(work, operation, arrays, (gpu.sms, *facts), site.allocator)
        return executor.run(work, call)[-1]
