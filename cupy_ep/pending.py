"""A call between its start and its wait."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from .calls import executor
from .calls.call import Call
from .calls.siblings import Siblings
from .calls.turns import Start
from .compilers import untraced
from .errors import Error
from .runtime.streams import forked
from .runtime.submission import Submission

Result = TypeVar("Result")


@untraced
class Pending(Generic[Result]):
    """A call whose send is enqueued. If it fits the buffer, it holds no SM until `wait`."""

    _result: Result

    def __init__(self, work: Submission, call: Call, first: Any) -> None:
        self._start = Start.new(is_seen=work.capture is None or work.capture.is_ours)
        executor.send(work, call, self._start)
        self._is_captured, self._named = work.capture is not None, work.named
        self._rest: tuple[Call, Any, Any] | None = call, work.requested, first
        self._stream, self._has_to_join = work.stream.ptr, call.program.plan.joint > 0
        if siblings := call.endpoint.siblings:
            siblings.note_start(call.endpoint.rank, self._stream, self)

    def wait(self) -> Result:
        """Enqueues the receive and returns the result. The host does not wait."""
        if self._rest is not None:
            call, stream, first = self._rest
            with Submission(call.endpoint.gpu, "cupy_ep.wait", stream, first) as work:
                self._enter(work, call)
                siblings = call.endpoint.siblings
                if siblings and (
                    self._has_to_join or siblings.is_in_long_dispatch(call.program.plan)
                ):
                    self._advance_with_siblings(work, call, siblings)
                if self._rest is not None:
                    self._receive(work, call)
        return self._result

    @property
    def _is_under_way(self) -> bool:
        """Neither waited for, nor ended by a reset."""
        if self._rest is None:
            return False
        return self._is_captured or self._rest[0].endpoint.turn.started is self._start

    def _enter(self, work: Submission, call: Call) -> None:
        if (work.capture is not None) != self._is_captured:
            raise Error("a call's start and its wait() must both be captured, or neither")
        call.endpoint.enter(work, resumes=self._start)
        if work.capture and not work.capture.is_ours:
            self._start.is_seen = False
        work.order_with_named(self._named)

    def _receive(self, work: Submission, call: Call) -> None:
        self._result, self._rest = executor.receive(work, call, self._start), None

    def _advance(self, work: Submission, call: Call) -> None:
        """A combine's result is left to its own wait. A dispatch's rows have no other place."""
        if not call.program.plan.joint:
            self._receive(work, call)
        elif self._has_to_join:
            self._has_to_join = False
            executor.join(work, call, self._start)

    def _advance_with_siblings(self, work: Submission, call: Call, siblings: Siblings) -> None:
        others = [
            (other, stream)
            for other, stream in siblings.started_beside(call.endpoint.rank, self._stream)
            if other._is_under_way and other._is_captured == self._is_captured
        ]
        work.order(call.footprint)
        with forked(work.stream, [stream for _, stream in others]):
            for other, stream in others:
                its_call, _, first = other._rest
                with Submission(work.gpu, "cupy_ep.wait", stream, first) as its_work:
                    other._enter(its_work, its_call)
                    other._advance(its_work, its_call)
            self._advance(work, call)
