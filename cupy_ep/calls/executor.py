"""Orders, launches and records calls: the one way to the GPU for every call."""

from typing import Any

from ..runtime.footprints import Footprint
from ..runtime.programs import BOTH, JOINT, RECEIVE, REST, SEND
from ..runtime.submission import Submission
from .call import Call
from .together import CallsTogether
from .turns import WHOLE, Start


def run(work: Submission, call: Call | CallsTogether) -> Any:
    """A whole call, and its result."""
    _enqueue(work, call, call.prepare(work), BOTH, WHOLE)
    return _finish(work, call, WHOLE)


def send(work: Submission, call: Call, start: Start) -> None:
    """The first half of a call."""
    call.start = start.number
    _enqueue(work, call, call.prepare(work), SEND, start)


def join(work: Submission, call: Call, start: Start) -> None:
    """Enqueues the part of the second half that the peers' calls cannot end without."""
    _enqueue(work, call, call.footprint, JOINT, start)


def receive(work: Submission, call: Call, start: Start) -> Any:
    """The second half, less what `join` is for, and the result."""
    call.start = start.number
    _enqueue(work, call, call.footprint, REST, start)
    return _finish(work, call, start)


def _finish(work: Submission, call: Call | CallsTogether, start: Start) -> Any:
    if sequel := call.sequel(work):
        _enqueue(work, sequel, sequel.footprint, RECEIVE, start)
    return call.finish(work)


def _enqueue(
    work: Submission, call: Call | CallsTogether, footprint: Footprint, part: int, start: Start
) -> None:
    """The call counts as under way from its first launch, so that an interrupt cannot hide it."""
    work.order(footprint)
    try:
        launches, stream = call.launches(work, part), work.stream.ptr
        for turn in work.turns:
            turn.started = start
        for launch in launches:
            launch(stream, start.number)
        for turn in work.turns if part not in (SEND, JOINT) else ():
            turn.started = None
    finally:
        work.record(footprint, *call.held(work))
