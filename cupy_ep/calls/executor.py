"""Binds calls to their programs and launches those: the one way to the GPU for every call."""

from collections.abc import Sequence
from typing import Any

from ..plan.constants import JUNCTION
from ..runtime.streams import forked
from ..runtime.submission import Submission
from .call import Call
from .turns import WHOLE, Start


def run(work: Submission, calls: Sequence[Call], side_streams: Sequence[Any] = ()) -> list[Any]:
    """Whole calls: one, or one for each rank of a cluster. Returns their results.

    With `side_streams`, one for each call but the first, they run side by side.
    """
    for call in calls:
        call.prepare(work)
    _enqueue(work, calls, range(len(calls[0].phases)), WHOLE, None, side_streams)
    return [call.finish(work) for call in calls]


def send(work: Submission, call: Call, start: Start) -> None:
    """The first half of a call."""
    call.prepare(work)
    call.arguments[-1] = start.number
    _enqueue(work, [call], range(len(call.program.plan.sends)), start, start)


def receive(work: Submission, call: Call, start: Start) -> Any:
    """The second half, and the result."""
    call.arguments[-1] = start.number
    _enqueue(work, [call], range(len(call.program.plan.sends), len(call.phases)), start, None)
    return call.finish(work)


def _enqueue(
    work: Submission,
    calls: Sequence[Call],
    phases: range,
    during: Start,
    after: Start | None,
    side_streams: Sequence[Any] = (),
) -> None:
    """The buffers' turns say `during` while it launches, and so still do if it is interrupted."""
    for call in calls:
        work.footprint.uses.append((call.program.extents, call.addresses))
        work.follows |= call.follows
        work.leads |= call.leads
    work.order()
    held: list[Any] = []
    allocations: dict[int, int] = {}
    try:
        for call in calls:
            if call.to_copy:
                call.copy_inputs(work)
        for turn in work.turns:
            turn.started = during
        if side_streams:
            _launch_side_by_side(work, calls, phases, side_streams)
        else:
            stream = work.stream.ptr
            for phase in phases:
                for call in calls:
                    for launch in call.phases[phase]:
                        launch(call.arguments, stream)
        for turn in work.turns:
            turn.started = after
    finally:
        for call in calls:
            call.hold(work, held, allocations)
        work.record(held, allocations)


def _launch_side_by_side(
    work: Submission, calls: Sequence[Call], phases: range, side_streams: Sequence[Any]
) -> None:
    # Launched early, a few blocks would crowd onto the first SMs to come free.
    fills_gpu = calls[0].endpoint.config.num_sms is None
    if work.capture:
        work.gpu.launch(JUNCTION.launch(1, unused=0), work.stream)
    # Joined after each phase, since CUDA may run a graph's branches one after another, and a
    # receive that came before another rank's send would then wait in vain.
    for phase in phases:
        with forked(work.stream, side_streams) as streams:
            for stream, call in zip(streams, calls, strict=True):
                for number, launch in enumerate(call.phases[phase]):
                    launch(call.arguments, stream.ptr, number > 0 or fills_gpu)
    if work.capture:
        work.gpu.launch(JUNCTION.launch(1, unused=0), work.stream)
