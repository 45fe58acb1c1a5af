"""The host-side all-gather with which ranks find each other, from whatever launched them."""

import atexit
import os
import sys
import time
from typing import Any, Protocol

from ..errors import Error
from .devices import gpu_in_use

_SECONDS_FOR_GLOO = 0.5
_MPI_WORLD_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# The innermost launcher first: torchrun and mpirun often run inside a Slurm job.
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
)


class Communicator(Protocol):
    rank: int
    size: int

    def all_gather(self, data: bytes, /) -> list[bytes]: ...


def launchers_local_rank() -> int | None:
    named = next((os.environ[name] for name in _LOCAL_RANKS if name in os.environ), "")
    return int(named) if named.isdecimal() else None


def local_rank(rank: int, by_rank: list[tuple[str, int | None]]) -> int:
    """From each rank's host and `launchers_local_rank`.

    It is the launcher's, since a subgroup's own ranks say nothing about the other GPUs.
    """
    host, named = by_rank[rank]
    here = [other for other, (their_host, _) in enumerate(by_rank) if their_host == host]
    # Processes that one launched task started have all inherited its number.
    are_distinct = len({by_rank[other][1] for other in here} - {None}) == len(here)
    return named if named is not None and are_distinct else here.index(rank)


class _Alone:
    rank, size = 0, 1

    def all_gather(self, data: bytes) -> list[bytes]:
        return [data]


class _Mpi:
    def __init__(self, comm: Any) -> None:
        self.wrapped = comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()

    def all_gather(self, data: bytes) -> list[bytes]:
        return self.wrapped.allgather(data)


class _Torch:
    quiet_from = 0.0  # When PyTorch's threads should be done with the latest gather.

    def __init__(self, distributed: Any, group: Any) -> None:
        self._distributed, self.wrapped = distributed, group
        self.rank, self.size = group.rank(), group.size()

    @property
    def gpu_for_gathering(self) -> int | None:
        """Under NCCL, the local rank as far as it can be told without a gather."""
        if gpu_in_use() is not None:
            return None
        if any(name in self._distributed.get_backend(self.wrapped) for name in ("gloo", "mpi")):
            return None
        if (bound := getattr(self.wrapped, "bound_device_id", None)) is not None:
            return bound.index
        named = os.environ.get("LOCAL_RANK", "")
        return int(named) if named.isdecimal() else self._distributed.get_rank()

    def all_gather(self, data: bytes) -> list[bytes]:
        gathered = [b""] * self.size
        self._distributed.all_gather_object(gathered, data, group=self.wrapped)
        _Torch.quiet_from = time.monotonic() + _SECONDS_FOR_GLOO
        return gathered


@atexit.register
def _let_gloo_finish() -> None:
    """Its thread frees a gather's tensors afterwards, and aborts the process if Python has ended.

    Only a group's destructor waits for that thread, and a DeepEP buffer or a Group keeps it alive.
    """
    time.sleep(max(0, _Torch.quiet_from - time.monotonic()))


def as_communicator(comm: Any) -> Communicator:
    if comm is None:
        return _launchers_world()
    if hasattr(comm, "Get_rank"):
        return _Mpi(comm)
    distributed = sys.modules.get("torch.distributed")
    # Also a group that was made apart from PyTorch's world, as vLLM's stateless ones are.
    if distributed is not None and callable(getattr(comm, "rank", None)):
        return _Torch(distributed, comm)
    if all(hasattr(comm, name) for name in ("rank", "size", "all_gather")):
        return comm
    raise TypeError(
        "comm must be an mpi4py communicator, a torch.distributed group or an object with rank, "
        f"size and all_gather, got {type(comm).__name__}"
    )


def _launchers_world() -> Communicator:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return _Torch(distributed, distributed.group.WORLD)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise Error("under torchrun, call torch.distributed.init_process_group() before init()")
    size = max(int(os.environ.get(name, 1)) for name in _MPI_WORLD_SIZES)
    if size == 1:
        return _Alone()
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise Error(
            f"this is one of {size} launched ranks: install mpi4py, or pass comm"
        ) from error
    if MPI.COMM_WORLD.Get_size() != size:
        raise Error(
            f"the launcher started {size} ranks, but mpi4py sees {MPI.COMM_WORLD.Get_size()}: "
            "use the launcher of the MPI that mpi4py was built for, or pass comm"
        )
    return _Mpi(MPI.COMM_WORLD)
