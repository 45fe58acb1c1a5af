"""Starts NVSHMEM, whose own sockets connect the ranks, and ends it. Failures say what to set."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar

import numpy as np

from ..errors import Error
from . import deadlines
from .collectives import Collectives
from .environment import changed_environment
from .libraries import nvshmem, nvshmem_host, nvshmem_version
from .settings import INTERFACE, NO_IDLE_PROXY, TRANSPORT, is_on, loaded_transports

# NVSHMEM waits without end for a rank that has failed, so the ranks compare notes this often.
_SECONDS_BETWEEN_REPORTS = 5


def status() -> int:
    nvshmem_host()
    return nvshmem.init_status()


def is_running() -> bool:
    return status() >= nvshmem.Init_status.STATUS_IS_INITIALIZED


def needs_proxy_to_exit() -> bool:
    """Whether NVSHMEM must have a proxy thread, if only so that `Start.abandon` works.

    Each start registers the exit handler bootstrap_finalize once more. Before 3.9 all of them run
    if NVSHMEM is running at exit: the first unloads the sockets' plugin, and the second calls it.
    """
    return nvshmem_version() < (3, 9)


class Start:
    """The latest time that cupy_ep started NVSHMEM, or tried to, if it has not ended it since.

    Attributes:
        settings: The environment of the process's first start. NVSHMEM reads all but the
            interface only then.
        process: The id of the one that it belongs to, and not of a fork.
    """

    latest: ClassVar["Start | None"] = None
    settings: ClassVar[Mapping[str, str]] = {}

    def __init__(self, ranks: Collectives, settings: Mapping[str, str]) -> None:
        """Collective. The `settings` are in the environment only meanwhile."""
        self._wanted, self.process = os.environ | dict(settings), os.getpid()
        Start.settings = Start.settings or self._wanted
        self._id, self._attributes = nvshmem.uniqueid(), nvshmem.InitAttr()
        id_bytes = self._id._data.view(np.uint8)
        with changed_environment(settings):
            self._on_all_ranks(ranks, "open NVSHMEM's socket", self._listen)
            id_bytes[:] = ranks.gather("sharing NVSHMEM's address", id_bytes.tolist())[0]
            Start.latest = self
            self._on_all_ranks(ranks, "start NVSHMEM", self._connect)

    @property
    def has_left_traces(self) -> bool:
        """If so, NVSHMEM cannot be started again in this process."""
        is_unused = status() == nvshmem.Init_status.STATUS_NOT_INITIALIZED
        return not (is_unused and self._step.ends_within(0))

    def finalize(self) -> None:
        """Collective."""
        nvshmem_host().nvshmemx_hostlib_finalize()
        Start.latest = None

    def abandon(self) -> None:
        """Not collective: for the process's exit. Stops the proxy thread, which would race with the
        exit handlers, and makes NVSHMEM's own handlers do nothing.
        """
        has_proxy = not is_on(self.settings, NO_IDLE_PROXY) or set(loaded_transports()) - {"ibgda"}
        # Despite its name it returns, after a start by a unique id.
        if (has_proxy or not needs_proxy_to_exit()) and self._step.ends_within(0) and is_running():
            nvshmem_host().nvshmem_global_exit(0)

    def _listen(self, rank: int, size: int) -> None:
        if rank == 0:
            nvshmem.get_uniqueid(self._id.ptr)

    def _connect(self, rank: int, size: int) -> None:
        nvshmem.set_attr_uniqueid_args(rank, size, self._id.ptr, self._attributes.ptr)
        nvshmem.hostlib_init_attr(nvshmem.Flags.INIT_WITH_UNIQUEID, self._attributes.ptr)
        # NVSHMEM 3.4.5 reports success once its sockets are connected, whatever follows.
        if not is_running():
            raise Error("the ranks found each other, but NVSHMEM could not connect their GPUs")

    def _on_all_ranks(
        self, ranks: Collectives, task: str, step: Callable[[int, int], None]
    ) -> None:
        self._step = deadlines.Background(partial(step, ranks.rank, ranks.size), ranks.device)
        deadline = time.monotonic() + ranks.patience
        while True:
            is_done = self._step.ends_within(min(_SECONDS_BETWEEN_REPORTS, ranks.patience))
            problem: object = self._step.error
            if not is_done and time.monotonic() >= deadline:
                problem = f"no answer within {ranks.patience:g} s"
            report = problem and f"rank {ranks.rank} could not {task} ({problem}). {self._remedy()}"
            # A rank that is done waits here for a slower one's report.
            seconds = ranks.patience + _SECONDS_BETWEEN_REPORTS
            reports = ranks.gather(f"trying to {task}", [is_done, report], seconds)
            if report := next((report for _, report in reports if report), None):
                raise Error(report)
            if all(is_done for is_done, _ in reports):
                return

    def _remedy(self) -> str:
        interface, transport = (self._wanted.get(name, "unset") for name in (INTERFACE, TRANSPORT))
        if (first := self.settings.get(TRANSPORT, "unset")) != transport:
            return (
                f"NVSHMEM keeps the {TRANSPORT} of a process's first start, which was {first}: set "
                "it before the first init() to one that serves all groups, such as ibrc"
            )
        return (
            f"Set {INTERFACE} (there: {interface}) to a network interface on which all hosts reach "
            f"each other, and {TRANSPORT} (there: {transport}) to one that they have: ibrc, ucx or "
            "libfabric. GPUs without peer access need one even on one host. NVSHMEM_DEBUG=INFO "
            f"shows what was tried, and {deadlines.PATIENCE} sets how long to wait"
        )


def turn_on_this_host(seconds: float = 60) -> contextlib.AbstractContextManager[None]:
    """For ranks that share a GPU. NVSHMEM has them meet in shared memory of a fixed name, and ends
    the process if another group starts at the same moment.
    """
    return deadlines.file_lock("/dev/shm", seconds)
