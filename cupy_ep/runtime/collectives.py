"""Steps that all ranks take together on the host. None waits for good, or fails on one alone."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..errors import Error, PeerTimeoutError
from . import deadlines
from .communicators import Communicator

_FAILING = "failing"


class Collectives:
    """Over a communicator that may itself wait without end, and so is called on another thread.

    Attributes:
        device: That thread's GPU, once one is chosen: NCCL gathers on the current one.
        patience: The seconds for a gather that names no others.
    """

    def __init__(self, comm: Communicator) -> None:
        self.rank, self.size, self._comm = comm.rank, comm.size, comm
        self.device: int | None = None
        self.patience: float = deadlines.DEFAULT_PATIENCE_SECONDS
        # So that a bad setting is refused only inside a step, where the other ranks hear of it.
        with contextlib.suppress(ValueError):
            self.patience = deadlines.patience()
        self._latest: deadlines.Background | None = None
        self._has_failed = False  # The latest gather.

    @contextlib.contextmanager
    def together(self, step: str, seconds: float | None = None) -> Iterator[None]:
        """All ranks enter within `seconds`. If the block raises on one, it does on all."""
        self._meet(step, seconds)
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                with contextlib.suppress(Exception):
                    problem = f"{step}: {type(error).__name__}: {error}"
                    self._exchange(_FAILING, problem, self.patience)
            raise
        self.gather(f"done {step}")

    def gather(self, step: str, value: Any = None, seconds: float | None = None) -> list[Any]:
        """Every rank's `value`, which travels as JSON. All ranks must be at the same `step`."""
        self._has_failed = True
        replies = self._exchange(step, value, seconds or self.patience)
        for rank, (their_step, their_value) in enumerate(replies):
            if their_step == _FAILING:
                raise Error(f"rank {rank} failed while {their_value}")
        for rank, (their_step, _) in enumerate(replies):
            if their_step != step:
                raise Error(f"rank {self.rank} is {step}, but rank {rank} is {their_step}")
        self._has_failed = False
        return [their_value for _, their_value in replies]

    def _meet(self, step: str, seconds: float | None) -> None:
        # A rank that has given up leaves a gather behind, so one does not show that all are here.
        for earlier in itertools.count():
            if all(self.gather(step, earlier, seconds)):
                return

    def _exchange(self, step: str, value: Any, seconds: float) -> list[Any]:
        if self._latest is None or self._latest.ends_within(seconds):
            send = partial(self._comm.all_gather, json.dumps([step, value]).encode())
            self._latest = deadlines.Background(send, self.device)
            if self._latest.ends_within(seconds):
                latest, self._latest = self._latest, None
                return [json.loads(reply) for reply in latest.result()]
        raise PeerTimeoutError(
            f"no answer within {seconds:g} s while {step}: some rank has died, is late or has "
            f"left this step out. Try again, or raise the Config's timeout or {deadlines.PATIENCE}"
        )
