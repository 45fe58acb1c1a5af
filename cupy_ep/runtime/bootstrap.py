"""Starts NVSHMEM, whose own sockets connect the ranks, and ends it. Failures say what to set."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import ClassVar

import numpy as np

from ..errors import Error
from . import deadlines
from .collectives import Collectives
from .environment import changed_environment
from .libraries import nvshmem, nvshmem_host
from .settings import INTERFACE, NO_IDLE_PROXY, TRANSPORT, is_on, loaded_transports

# NVSHMEM waits without end for a rank that has failed, so the ranks compare notes this often.
_SECONDS_BETWEEN_REPORTS = 5


def status() -> int:
    nvshmem_host()
    return nvshmem.init_status()


def is_running() -> bool:
    return status() >= nvshmem.Init_status.STATUS_IS_INITIALIZED


class Start:
    """The latest time that cupy_ep started NVSHMEM, or tried to, if it has not ended it since.

    Attributes:
        settings: The environment that NVSHMEM has read.
    """

    latest: ClassVar["Start | None"] = None

    def __init__(self, ranks: Collectives, settings: Mapping[str, str]) -> None:
        """Collective. The `settings` are in the environment only meanwhile."""
        self._ranks, self.process = ranks, os.getpid()
        self._step: Future[None]
        self.settings = os.environ | dict(settings)
        self._id, self._attributes = nvshmem.uniqueid(), nvshmem.InitAttr()
        id_bytes = self._id._data.view(np.uint8)
        with changed_environment(settings):
            self._on_all_ranks("open NVSHMEM's socket", self._listen)
            id_bytes[:] = ranks.gather("sharing NVSHMEM's address", id_bytes.tolist())[0]
            Start.latest = self
            self._on_all_ranks("start NVSHMEM", self._connect)

    @property
    def has_left_traces(self) -> bool:
        """If so, NVSHMEM cannot be started again in this process."""
        return not self._step.done() or status() != nvshmem.Init_status.STATUS_NOT_INITIALIZED

    def finalize(self) -> None:
        """Collective."""
        nvshmem_host().nvshmemx_hostlib_finalize()
        Start.latest = None

    def stop_proxy(self) -> None:
        """Not collective. For the process's exit, after which NVSHMEM is of no more use.

        The proxy thread polls pinned memory, which CUDA's exit handler unmaps under it.
        """
        has_proxy = not is_on(self.settings, NO_IDLE_PROXY) or set(loaded_transports()) - {"ibgda"}
        # Despite its name: after a start by a unique id, it only joins that thread, and returns.
        # Without such a thread, NVSHMEM 3.4.5 would crash in it.
        if has_proxy and self._step.done() and is_running():
            nvshmem_host().nvshmem_global_exit(0)

    def _listen(self) -> None:
        if self._ranks.rank == 0:
            nvshmem.get_uniqueid(self._id.ptr)

    def _connect(self) -> None:
        rank, size, attributes = self._ranks.rank, self._ranks.size, self._attributes.ptr
        nvshmem.set_attr_uniqueid_args(rank, size, self._id.ptr, attributes)
        nvshmem.hostlib_init_attr(nvshmem.Flags.INIT_WITH_UNIQUEID, attributes)
        # NVSHMEM 3.4.5 reports success once its sockets are connected, whatever follows.
        if not is_running():
            raise Error("the ranks found each other, but NVSHMEM could not connect their GPUs")

    def _on_all_ranks(self, task: str, step: Callable[[], None]) -> None:
        ranks = self._ranks
        self._step = outcome = deadlines.in_background(step, ranks.device)
        deadline = time.monotonic() + ranks.patience
        while True:
            deadlines.ends_within(outcome, min(_SECONDS_BETWEEN_REPORTS, ranks.patience))
            is_done, problem = outcome.done(), None
            if is_done and (error := outcome.exception()):
                problem = self._explained(task, str(error))
            elif not is_done and time.monotonic() >= deadline:
                problem = self._explained(task, f"no answer within {ranks.patience:g} s")
            # A rank that is done waits here for a slower one's report.
            seconds = ranks.patience + _SECONDS_BETWEEN_REPORTS
            reports = ranks.gather(f"trying to {task}", [is_done, problem], seconds)
            if problem := next((problem for _, problem in reports if problem), None):
                raise Error(problem)
            if all(is_done for is_done, _ in reports):
                return

    def _explained(self, task: str, problem: str) -> str:
        interface, transport = (self.settings.get(name, "unset") for name in (INTERFACE, TRANSPORT))
        return (
            f"rank {self._ranks.rank} could not {task} ({problem}). Set {INTERFACE} (there: "
            f"{interface}) to a network interface on which all hosts reach each other, and "
            f"{TRANSPORT} (there: {transport}) to one that they have: ibrc, ucx or libfabric. GPUs "
            "without peer access need one even on one host. NVSHMEM_DEBUG=INFO shows what was "
            f"tried, and {deadlines.PATIENCE} sets how long to wait"
        )


def turn_on_this_host(seconds: float = 60) -> contextlib.AbstractContextManager[None]:
    """For ranks that share a GPU. NVSHMEM has them meet in shared memory of a fixed name, and ends
    the process if another group starts at the same moment.
    """
    return deadlines.file_lock("/dev/shm", seconds)
