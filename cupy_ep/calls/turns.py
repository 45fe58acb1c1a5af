"""A buffer has one call under way at a time: its send is enqueued, and its receive not yet."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

_numbers = itertools.count()


@dataclass(eq=False)
class Start:
    """Names a call that is under way.

    Attributes:
        number: By which the kernels know it; 0 for a call that is enqueued whole.
        is_seen: False if either half is in another framework's graph, whose replays the host does
            not see. Only the kernels can then check that the two halves follow each other.
    """

    number: int
    is_seen: bool = True

    @classmethod
    def new(cls, is_seen: bool) -> Start:
        return cls(next(_numbers) % 0xFFFFFFFF + 1, is_seen)


WHOLE = Start(0)


@dataclass
class Turn:
    """A buffer has one for what has run, and one in each capture for what a replay does.

    Attributes:
        started: The call that is under way.
        resumes: In a capture, the call that has to be under way when a replay begins.
    """

    started: Start | None = None
    resumes: Start | None = None


def seen(start: Start | None) -> Start | None:
    return start if start is not None and start.is_seen else None
