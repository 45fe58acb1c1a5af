"""One rank's dispatch."""

from __future__ import annotations

from numbers import Number
from operator import attrgetter
from typing import Any

from ..errors import Error
from ..plan.calls import DISPATCH, KEPT_INPUTS, SIZED_REST
from ..plan.checks import as_integer, check_scale
from ..plan.formats import RESULT_FIELDS, ResultFormat
from ..plan.sizes import ROWS_NEEDED_OFFSET
from ..plan.steps import Schedule
from ..results import Dispatched, Handle, HandleFacts
from ..runtime.footprints import Footprint
from ..runtime.readings import NO_ARRAY, RESULT, of_results
from ..runtime.submission import Submission
from ..runtime.waiting import wait_for_stream
from .call import Allocator, Call
from .direct import DirectShare
from .endpoint import Endpoint
from .handles import check_handle, note_dispatch, tokens_in
from .turns import WHOLE

_outputs_of = attrgetter("handle.array", *RESULT_FIELDS)
_NO_KEPT = tuple(None for name in DISPATCH.arrays if name.startswith("kept."))
_NO_OUTPUTS = (None,) * (1 + len(RESULT_FIELDS))
_NO_READINGS: Any = (NO_ARRAY,) * len(_NO_OUTPUTS)
_NEW_HANDLE, _FIRST_FIELD = map(DISPATCH.arrays.index, ("out.handle", "out.x"))


class DispatchCall(Call):
    _sync = False

    def __init__(
        self,
        work: Submission,
        endpoint: Endpoint,
        inputs: tuple[Any, ...],
        options: tuple[Any, ...],
        handle: Any,
        out: Any,
        sync: bool,
        zero_unused: bool,
        allocator: Allocator | None,
        schedule: Schedule,
    ) -> None:
        """`inputs` are the first of DISPATCH's arrays, and `options` the fields of an Options."""
        self._out, zero_unused, global_scale = out, bool(zero_unused), None
        # The last input is global_scale. A number is a fact of the plan, and no array.
        if inputs[-1] is not None and isinstance(inputs[-1], Number):
            inputs, global_scale = (*inputs[:-1], None), check_scale("global_scale", inputs[-1])
        if sync:
            if work.capture:
                raise Error("sync=True waits for the GPU, so it cannot be part of a capture")
            if out is not None:
                raise ValueError("out must be None with sync=True, which sizes the result itself")
            self._sync, self._rest = True, (zero_unused, schedule, global_scale)
        if options[-1] is not None or options[-2] is not None:
            *names, alignment, capacity = options
            options = (
                *names,
                as_integer("expert_alignment", alignment),
                as_integer("capacity", capacity),
            )

        repeats = routing = form = share = None
        outputs, known = _NO_OUTPUTS, _NO_READINGS
        if handle is not None:
            count = tokens_in(handle, endpoint, work, inputs[0])
            repeats, routing = (handle.facts.form, count), handle.array
        if out is not None:
            if not isinstance(out, Dispatched):
                raise TypeError(f"out must be a Dispatched, got {type(out).__name__}")
            check_handle("out", out.handle, endpoint)
            _, form, _, share, _ = out.handle.facts
            outputs, known = _outputs_of(out), of_results.get(out)

        direct, arrays = share and share.plan, [*inputs, *_NO_KEPT, routing, *outputs]
        how = zero_unused, self._sync, schedule, global_scale
        facts = endpoint.planner, options, repeats, form, direct, *how
        super().__init__(work, DISPATCH, arrays, facts, allocator, endpoint, share, known or ())
        if known is None:
            self._remember(out)
        if share:
            self._require_own_arrays(share)

    def prepare(self, work: Submission) -> Footprint:
        endpoint = self.endpoint
        if endpoint.siblings:
            is_long = self.program.plan.tokens > endpoint.geometry.window
            endpoint.siblings.note_dispatch(endpoint.rank, is_long)
        return Call.prepare(self, work)

    def _remember(self, out: Dispatched) -> None:
        """Arrays that cupy_ep has made need to be read only once."""
        readings = self._bindings.given[_FIRST_FIELD:]
        are_ours = all(kind is None or kind[0] & RESULT for kind, *_ in readings)
        of_results[out] = readings if are_ours else ()

    def _require_own_arrays(self, share: DirectShare) -> None:
        for field in ("x", "scales"):
            name = f"out.{field}"
            operand = self.program.plan.operands.get(name)
            address = self._bindings.given[DISPATCH.arrays.index(name)][1]
            if operand and operand.array.nbytes and not share.holds(field, address):
                raise ValueError(f"{name} must be the direct result's own array, got another")

    def finish(self, work: Submission) -> Dispatched:
        result, tokens = self._out, self.program.plan.tokens
        if result is None:
            call = self._sized if self._sync else self
            endpoint, form = self.endpoint, call.program.plan.form
            facts = HandleFacts(endpoint.identity, form, tokens, None, endpoint.geometry.dtype)
            by_name = dict(zip(RESULT_FIELDS, call.arrays[_FIRST_FIELD:], strict=True))
            result = Dispatched(**by_name, handle=Handle(call.arrays[_NEW_HANDLE], facts))
        note_dispatch(result.handle, tokens, work)
        return result

    def sequel(self, work: Submission) -> Call | None:
        """With `sync`, the launches so far have sent the first tokens and counted the rows."""
        if not self._sync:
            return None
        # The peers have had this rank's rows, so a call that fails here must not be made again.
        self.endpoint.turn.started = WHOLE
        wait_for_stream(work.stream)
        self.endpoint.require_peers()
        form: ResultFormat = self.program.plan.form
        if form.rows.layout != "batched":
            needed = work.gpu.read_int(self.binding.addresses[_NEW_HANDLE] + ROWS_NEEDED_OFFSET)
            form = form._replace(rows=form.rows.resized(min(needed, form.rows.capacity)))
        own, tokens = dict(zip(DISPATCH.arrays, self.arrays, strict=True)), self.program.plan.tokens
        needs = {"handle": own["handle"], "kept.handle": own["out.handle"]}
        for name in KEPT_INPUTS if tokens > self.endpoint.geometry.window else ():
            needs[name] = own[name] if own[f"kept.{name}"] is None else own[f"kept.{name}"]
        arrays = [*map(needs.get, DISPATCH.arrays)]
        facts = self.endpoint.planner, form, tokens, *self._rest
        try:
            self._sized = Call(work, SIZED_REST, arrays, facts, self._allocator, self.endpoint)
            self._sized.prepare(work)
        except (TypeError, ValueError) as error:
            raise Error(f"{error}. The tokens were sent, so all ranks must reset()") from error
        return self._sized
