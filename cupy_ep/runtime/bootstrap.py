"""Starts NVSHMEM, whose own sockets connect the ranks. Every failure says what to set."""

import contextlib
import os
from collections.abc import Callable, MutableMapping

import numpy as np

from ..errors import Error
from .communicators import Communicator, gather
from .deadlines import attempt, file_lock
from .libraries import nvshmem

INTERFACE = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"
PATIENCE = "CUPY_EP_BOOTSTRAP_TIMEOUT"
_DEFAULT_PATIENCE_SECONDS = 300


def choose_settings(environment: MutableMapping[str, str], one_host: bool) -> None:
    """What the user has set stays."""
    if one_host:
        # No network transport, and no socket that another host can reach.
        environment.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")
        environment.setdefault(INTERFACE, "lo")
    elif interface := environment.get("NCCL_SOCKET_IFNAME"):
        environment.setdefault(INTERFACE, interface)


def start(comm: Communicator, one_host: bool, enter_gpu: Callable[[], object]) -> None:
    """Collective, and so are its errors. `enter_gpu` makes the rank's GPU a thread's own."""
    choose_settings(os.environ, one_host)
    seconds = _patience()
    unique_id = nvshmem.uniqueid()
    id_bytes = unique_id._data.view(np.uint8)

    def listen() -> None:
        if comm.rank == 0:
            nvshmem.get_uniqueid(unique_id.ptr)

    def connect() -> None:
        enter_gpu()
        attributes = nvshmem.InitAttr()
        nvshmem.set_attr_uniqueid_args(comm.rank, comm.size, unique_id.ptr, attributes.ptr)
        nvshmem.hostlib_init_attr(nvshmem.Flags.INIT_WITH_UNIQUEID, attributes.ptr)

    _on_all_ranks(comm, "open NVSHMEM's socket", listen, seconds)
    id_bytes[:] = gather(comm, "sharing NVSHMEM's address", id_bytes.tolist())[0]
    _on_all_ranks(comm, "start NVSHMEM", connect, seconds)


def turn_on_this_host(seconds: float = 60) -> contextlib.AbstractContextManager[None]:
    """For ranks that share a GPU. NVSHMEM has them meet in shared memory of a fixed name, and ends
    the process if another group starts at the same moment.
    """
    return file_lock("/dev/shm", seconds)


def _patience() -> float:
    setting = os.environ.get(PATIENCE, str(_DEFAULT_PATIENCE_SECONDS))
    if not setting.isdecimal() or int(setting) == 0:
        raise ValueError(f"{PATIENCE} must be a positive number of seconds, got {setting!r}")
    return int(setting)


def _on_all_ranks(comm: Communicator, task: str, step: Callable[[], None], seconds: float) -> None:
    # NVSHMEM waits for a missing peer without end.
    reports = gather(comm, f"trying to {task}", [attempt(step, seconds), os.environ.get(INTERFACE)])
    for rank, (problem, interface) in enumerate(reports):
        if problem is not None:
            raise Error(
                f"rank {rank} could not {task} ({problem}). Set {INTERFACE} (there: "
                f"{interface or 'unset'}) to a network interface on which all hosts reach each "
                "other, and NVSHMEM_REMOTE_TRANSPORT to one that they have: ibrc, ucx or "
                "libfabric. NVSHMEM_DEBUG=INFO shows what was tried, and "
                f"{PATIENCE} sets how long to wait"
            )
