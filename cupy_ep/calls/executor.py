"""Orders, launches and records calls: the one way to the GPU for every call."""

from typing import Any

from ..runtime.programs import BOTH, RECEIVE, SEND
from ..runtime.submission import Submission
from .call import Call
from .together import CallsTogether
from .turns import WHOLE, Start


def run(work: Submission, call: Call | CallsTogether) -> Any:
    """A whole call, and its result."""
    call.prepare(work)
    _enqueue(work, call, BOTH, WHOLE, None)
    return call.finish(work)


def send(work: Submission, call: Call, start: Start) -> None:
    """The first half of a call."""
    call.prepare(work)
    call.start = start.number
    _enqueue(work, call, SEND, start, start)


def receive(work: Submission, call: Call, start: Start) -> Any:
    """The second half, and the result."""
    call.start = start.number
    _enqueue(work, call, RECEIVE, start, None)
    return call.finish(work)


def _enqueue(
    work: Submission, call: Call | CallsTogether, part: int, during: Start, after: Start | None
) -> None:
    """The buffers' turns say `during` while it launches, and so still do if it is interrupted."""
    work.order(call.footprint)
    try:
        if call.to_copy:
            call.copy_inputs(work)
        for turn in work.turns:
            turn.started = during
        call.launch(work, part)
        for turn in work.turns:
            turn.started = after
    finally:
        held, allocations = call.held(work)
        work.record(call.footprint, held, allocations)
