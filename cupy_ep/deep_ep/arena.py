"""A buffer whose calls bring their own shapes, and the calls that V1 and V2 share."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..calls import executor
from ..calls.call import Call
from ..compilers import untraced
from ..errors import Error
from ..group import Group
from ..pending import Pending
from ..plan import status
from ..plan.codes import BadInput
from ..plan.plans import Operation
from ..plan.sizes import MAX_EXPERTS
from ..plan.steps import SPLIT_CALL, WHOLE_CALL
from ..runtime.libraries import cupy
from ..runtime.streams import RelaxedCapture, new_event
from ..runtime.submission import Submission
from ..runtime.waiting import poll_until
from .dispatch_plans import DISPATCH
from .frameworks import Framework
from .plans import COMBINE, MASK_EDIT, REFUSAL
from .routes import Counted, Request, Route
from .sized import SizedDispatch
from .sizing import ArenaSpec

Arrays = dict[str, Any]  # By their names in an Operation.


class ArenaHandle(NamedTuple):
    """What a DeepEP handle keeps of its dispatch."""

    arena: Arena
    route: Route
    array: Any

    @property
    def topk_idx(self) -> Any:
        """A view of the ids that the kernels have kept: int32, and -1 for any out of range."""
        route, arena = self.route, self.arena.endpoint.geometry
        first = replace(arena, num_experts=route.num_experts).handle_offsets(0)["experts"] // 4
        ids = self.array[first : first + route.tokens * route.top_k]
        return ids.reshape(route.tokens, route.top_k)[:, : route.own_columns]


class Context(NamedTuple):
    """Where a call runs.

    Attributes:
        stream: None for the framework's current one.
        held: Lives until the GPU is done with the call.
    """

    framework: Framework
    stream: Any = None
    held: Any = None


class Arena:
    """An arena has one call in flight at a time.

    Attributes:
        in_flight: The receive of a call whose hook has not run, or None.
    """

    def __init__(self, group: Group, spec: ArenaSpec, nbytes: int) -> None:
        """Collective."""
        self.endpoint = group._connect(spec.config, arena=spec.layout(nbytes))
        runtime, gpu = cupy.cuda.runtime, self.endpoint.gpu
        self._kilohertz = runtime.deviceGetAttribute(runtime.cudaDevAttrClockRate, gpu.index)
        self.in_flight: _Receive | None = None
        self._may_overflow: Any = None  # The event after a dispatch with num_worst_tokens.

    def poll(self) -> None:
        """Raises what has made an earlier result wrong. An id out of range has not."""
        endpoint = self.endpoint
        if self._may_overflow is not None:
            with RelaxedCapture():
                poll_until(lambda: self._may_overflow.done)
            self._may_overflow = None
        record = endpoint.status
        if record.any_lost:
            endpoint.require_peers()
        if record.rows_needed or record.bad_input > BadInput.BAD_EXPERT:
            raise status.take_input_error(record, endpoint.rank, endpoint.geometry) or Error()

    def dispatch(
        self,
        context: Context,
        inputs: Arrays,
        request: Request,
        repeats: ArenaHandle | None = None,
        *,
        is_split: bool = False,
    ) -> tuple[Arrays, ArenaHandle]:
        if repeats is not None:
            inputs["handle"] = repeats.array
        schedule = SPLIT_CALL if is_split else WHOLE_CALL
        facts = request, repeats and repeats.route, schedule, self._kilohertz
        call = self._exchange(context, DISPATCH, inputs, facts, inputs["x"], is_split)
        return self._routed(call)

    def dispatch_sized(
        self, context: Context, inputs: Arrays, request: Request
    ) -> tuple[Arrays, ArenaHandle, Counted]:
        """The host waits for the counts, and the result has just the rows that it needs."""
        endpoint, allocator = self.endpoint, context.framework.allocator
        with Submission(endpoint.gpu, "deep_ep", context.stream, inputs["x"]) as work:
            if work.capture:
                raise Error(
                    "a dispatch that waits for its counts cannot be part of a capture: pass "
                    "num_worst_tokens, or in V2 do_cpu_sync=False"
                )
            endpoint.enter(work)
            facts = endpoint.planner, request, None, WHOLE_CALL, self._kilohertz
            arrays, held = [*map(inputs.get, DISPATCH.arrays)], context.held
            call = SizedDispatch(work, endpoint, arrays, facts, allocator, held, self._counted.ptr)
            executor.run(work, call)
        return *self._routed(call.rest), call.counted

    def combine(
        self,
        context: Context,
        inputs: Arrays,
        routed: ArenaHandle,
        *,
        exact: bool,
        sums_ranks: bool = False,
        num_sms: int | None = None,
        is_split: bool = False,
    ) -> Arrays:
        inputs["handle"], schedule = routed.array, SPLIT_CALL if is_split else WHOLE_CALL
        facts = routed.route, exact, sums_ranks, num_sms, schedule, self._kilohertz
        call = self._exchange(context, COMBINE, inputs, facts, inputs["y"], is_split)
        return dict(zip(COMBINE.arrays, call.arrays, strict=True))

    def expect_overflow(self, stream: Any) -> None:
        """The next call waits for the latest, to tell whether that had room for its rows."""
        if not (stream.ptr and stream.is_capturing()):
            self._may_overflow = new_event(stream)

    def refuse(self, context: Context) -> None:
        """Takes the place of a call that this rank cannot make, so that no peer waits for it."""
        stream = context.stream or context.framework.current_stream()
        if not (stream.ptr and stream.is_capturing()):
            with contextlib.suppress(Error):  # Then the peers know already, or are gone.
                self._exchange(context._replace(stream=stream), REFUSAL, {}, (), None, False)

    def edit_masks(self, context: Context, twin: Arena, edit: int, rank: int, out: Any) -> None:
        endpoint = self.endpoint
        with Submission(endpoint.gpu, "deep_ep", context.framework.current_stream(), out) as work:
            endpoint.claim(work)
            facts = endpoint.planner, twin.endpoint.planner, edit, rank
            executor.run(work, Call(work, MASK_EDIT, [out], facts, None, endpoint))

    def forget_errors(self) -> None:
        """Before a new epoch."""
        status.forget_losses(self.endpoint.status)
        self.endpoint.turn.started = None
        if self.endpoint.status.bad_input == BadInput.STALE_HANDLE:
            self.endpoint.status.bad_input = 0

    def hook(self) -> Callable[[], None]:
        """For the call in flight."""
        # Weakly, since a hook that a caller keeps must not pin its call's memory.
        return partial(self._run_hook, weakref.ref(self.in_flight))

    def receive(self) -> None:
        """Ends the call in flight, if any. To do so before its hook only costs some overlap."""
        if (receive := self.in_flight) is None:
            return
        self.in_flight, framework = None, receive.framework
        if framework.current_stream().ptr == receive.stream.ptr:
            receive.pending.wait()
        else:
            with framework.on(receive.stream):
                receive.pending.wait()

    @untraced
    def _run_hook(self, own: Callable[[], Any]) -> None:
        if own() is self.in_flight:
            self.receive()

    def _exchange(
        self,
        context: Context,
        operation: Operation,
        inputs: Arrays,
        facts: tuple[Any, ...],
        first: Any,
        is_split: bool,
    ) -> Call:
        if self.in_flight is not None:
            self.receive()
        (framework, stream, held), endpoint = context, self.endpoint
        with Submission(endpoint.gpu, "deep_ep", stream, first) as work:
            endpoint.enter(work)
            arrays, facts = [*map(inputs.get, operation.arrays)], (endpoint.planner, *facts)
            call = Call(work, operation, arrays, facts, framework.allocator, endpoint, held)
            if is_split:
                call.read_at_wait = ("topk_idx", "topk_weights") * (operation is COMBINE)
                pending: Pending[Any] = Pending(work, call, first)
                self.in_flight = _Receive(pending, framework, framework.current_stream())
            else:
                executor.run(work, call)
        return call

    def _routed(self, call: Call) -> tuple[Arrays, ArenaHandle]:
        arrays = dict(zip(DISPATCH.arrays, call.arrays, strict=True))
        return arrays, ArenaHandle(self, call.program.plan.form, arrays["out.handle"])

    @cached_property
    def _counted(self) -> Any:
        return cupy.cuda.alloc_pinned_memory(4 * (2 + MAX_EXPERTS))


@dataclass(eq=False)
class _Receive:
    pending: Pending[Any]
    framework: Framework
    stream: Any  # Of the call's send, where DeepEP's hook runs too.
