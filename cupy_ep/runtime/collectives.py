"""Steps that all ranks take together on the host. None waits for good, or fails on one alone."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from threading import get_ident
from typing import Any

from ..errors import Error, PeerTimeoutError
from . import deadlines
from .communicators import Communicator

_MEETING, _FAILING = "meeting", "failing"

# By a communicator's id, since several groups may share one: the gather that it has not finished,
# and the thread that is taking a step on it.
_open_gathers: dict[int, deadlines.Background] = {}
_threads: dict[int, int] = {}


class Collectives:
    """Over a communicator that may itself wait without end, and so is called on another thread.

    Attributes:
        device: That thread's GPU, once one is chosen: NCCL gathers on the current one.
        patience: The seconds for a gather that names no others.
    """

    def __init__(self, comm: Communicator) -> None:
        self.rank, self.size, self.comm = comm.rank, comm.size, comm
        self.device: int | None = None
        self.patience: float = deadlines.DEFAULT_PATIENCE_SECONDS
        # So that a bad setting is refused only inside a step, where the other ranks hear of it.
        with contextlib.suppress(ValueError):
            self.patience = deadlines.patience()
        self._key = id(getattr(comm, "wrapped", comm))
        self._has_failed = False  # The latest gather.
        self._since_meeting = 0  # Steps taken `at_once`.

    @contextlib.contextmanager
    def together(self, step: str, seconds: float | None = None) -> Iterator[None]:
        """All ranks enter within `seconds`. If the block raises on one, it does on all."""
        with self._on_one_thread(step):
            self._meet(step, seconds or self.patience)
            with self._telling_of_failure(step):
                yield
            self.gather(f"done {step}")

    def at_once(self, step: str, make_value: Callable[[], Any]) -> list[Any]:
        """A step that is a single `gather`, for a caller that takes it in every layer."""
        with self._on_one_thread(step):
            self._has_failed = False
            with self._telling_of_failure(step):
                value = make_value()
            # Numbered, so that one that a rank has given up on is not taken for the next.
            values = self.gather(f"{step} (number {self._since_meeting + 1})", value)
            self._since_meeting += 1
            return values

    def gather(self, step: str, value: Any = None, seconds: float | None = None) -> list[Any]:
        """Every rank's `value`, which travels as JSON. All ranks must be at the same `step`."""
        self._has_failed = True
        steps, values = self._exchange([step, value], step, seconds or self.patience)
        if _FAILING in steps:
            rank = steps.index(_FAILING)
            raise Error(f"rank {rank} failed while {values[rank]}")
        self._require_same(step, steps)
        self._has_failed = False
        return values

    def _meet(self, step: str, seconds: float) -> None:
        # A rank that has given up on any step leaves a gather behind. So all are known to be here
        # only when each is in its second gather, or a later one.
        for earlier in itertools.count():
            kinds, values = self._exchange([_MEETING, [step, earlier]], step, seconds)
            if set(kinds) == {_MEETING} and all(theirs for _, theirs in values):
                break
        self._require_same(step, [theirs for theirs, _ in values])
        self._has_failed, self._since_meeting = False, 0

    @contextlib.contextmanager
    def _on_one_thread(self, step: str) -> Iterator[None]:
        if _threads.setdefault(self._key, get_ident()) != get_ident():
            raise Error(f"another thread is in a collective step, so this one cannot be {step}")
        try:
            yield
        finally:
            _threads.pop(self._key, None)

    @contextlib.contextmanager
    def _telling_of_failure(self, step: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                with contextlib.suppress(Exception):
                    problem = f"{step}: {type(error).__name__}: {error}"
                    self._exchange([_FAILING, problem], step, self.patience)
            raise

    def _require_same(self, step: str, by_rank: list[str]) -> None:
        for rank, theirs in enumerate(by_rank):
            if theirs != step:
                raise Error(f"rank {self.rank} is {step}, but rank {rank} is {theirs}")

    def _exchange(self, pair: list[Any], step: str, seconds: float) -> tuple[list[Any], list[Any]]:
        earlier = _open_gathers.get(self._key)
        if earlier is None or earlier.ends_within(seconds):
            send = partial(self.comm.all_gather, json.dumps(pair).encode())
            _open_gathers[self._key] = gather = deadlines.Background(send, self.device)
            if gather.ends_within(seconds):
                del _open_gathers[self._key]
                replies = [*map(json.loads, gather.result())]
                return [first for first, _ in replies], [second for _, second in replies]
        raise PeerTimeoutError(
            f"no answer within {seconds:g} s while {step}: some rank has died, is late or has "
            f"left this step out. Try again, or set {deadlines.PATIENCE} to more seconds"
        )
