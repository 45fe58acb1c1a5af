"""How a call is cut into launches, and what each team does in each: see Step in call.cuh."""

from typing import NamedTuple

from .sizes import MAX_TOKENS, Geometry


class Schedule(NamedTuple):
    """By default a call is one launch.

    Attributes:
        is_split: The caller enqueues a start and a wait.
        rounds: If not 0, all ranks' launches take turns, so that none ever waits for another. Each
            of so many rounds sends, relays and receives one window of tokens.
        is_deferred: The start of a split call must never wait, so a long combine's only copies `y`.
    """

    is_split: bool = False
    rounds: int = 0
    is_deferred: bool = False


WHOLE_CALL, SPLIT_CALL = Schedule(), Schedule(is_split=True)
DEFERRED_CALL = Schedule(is_split=True, is_deferred=True)


class Part(NamedTuple):
    """The tokens of each rank that a team handles in one launch."""

    begin: int
    end: int

    @property
    def runs(self) -> bool:
        return self.end >= 0


NOTHING, ONLY_HEADERS, EVERYTHING = Part(0, -1), Part(0, 0), Part(0, MAX_TOKENS + 1)


class Step(NamedTuple):
    """One launch of an exchange."""

    sent: Part = NOTHING
    relayed: Part = NOTHING
    received: Part = NOTHING

    @classmethod
    def receiving(cls, part: Part, forwards: bool) -> "Step":
        return cls(NOTHING, part if forwards else NOTHING, part)


def in_one_launch(forwards: bool) -> Step:
    return Step.receiving(EVERYTHING, forwards)._replace(sent=EVERYTHING)


# A start, a wait and a whole call. On one node each has a kernel of its own.
COMMON_STEPS = Step(sent=EVERYTHING), Step(received=EVERYTHING), in_one_launch(False)


def in_rounds(geometry: Geometry, rounds: int, forwards: bool) -> list[Step]:
    steps = []
    for begin in range(0, rounds * geometry.window, geometry.window):
        part = Part(begin, min(begin + geometry.window, geometry.max_tokens))
        steps += [Step(sent=part), *[Step(relayed=part)] * forwards, Step(received=part)]
    return steps
