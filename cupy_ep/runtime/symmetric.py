"""NVSHMEM's symmetric memory."""

import atexit
import contextlib
import ctypes
import weakref
from functools import cache, cached_property
from typing import Any, NamedTuple

from ..errors import Error
from ..plan.nodes import Nodes
from . import bootstrap
from .communicators import Communicator, gather
from .devices import Gpu
from .libraries import cupy, nvshmem, pathfinder

_PROBE_BYTES = 512


@cache
def _collectives() -> Any:
    """Through ctypes, which lets go of the GIL while they wait for other ranks. The bindings hold
    it, and so stop a deadline, or a communicator that sends from a thread.
    """
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path)
    library.nvshmem_malloc.argtypes = library.nvshmem_free.argtypes = [ctypes.c_size_t]
    library.nvshmem_malloc.restype = ctypes.c_size_t
    return library


def _skip_exit_handlers() -> None:
    """A process that ends with NVSHMEM still running can crash in C libraries' exit handlers."""
    libc = ctypes.CDLL(None)
    # These run in the opposite order: after Python has ended, and before any library's own.
    libc.on_exit(libc._exit, None)
    getattr(libc, "__cxa_atexit")(libc.fflush, None, None)


class Region:
    """The same allocation on every rank. It is freed some time after all have dropped it."""

    def __init__(self, addresses: list[int]) -> None:
        self.addresses = addresses  # As mapped here; 0 for a peer that cannot be mapped.


class Reserve:
    """A zeroed region that is handed out in pieces, each once. All ranks must ask alike."""

    def __init__(self, heap: "Heap", region: Region, nbytes: int, nodes: Nodes) -> None:
        """The kernels that cross between `nodes` have been admitted to the heap."""
        self.heap, self.room, self._nodes = heap, nbytes, nodes
        self._region, self._used = region, 0

    def take(self, nbytes: int, nodes: Nodes) -> list[int] | None:
        first = self._used
        if nbytes > self.room or (nodes.has_network and nodes != self._nodes):
            return None
        self._used, self.room = first + nbytes, self.room - nbytes
        return [address and address + first for address in self._region.addresses]


class _Allocation(NamedTuple):
    address: int
    nbytes: int
    region: weakref.ref[Region]
    outlives_heap: bool


class Heap:
    """Every method is collective."""

    def __init__(self, comm: Communicator, gpu: Gpu, one_host: bool, sharers: int) -> None:
        self._comm = comm
        self._allocations = 0
        self._spare_bytes = 0  # Freed, and still part of the heap.
        self._regions: dict[int, _Allocation] = {}
        self._modules: set[int] = set()
        pathfinder.load_nvidia_dynamic_lib("nvshmem_host")
        self._started_here = nvshmem.init_status() < nvshmem.Init_status.STATUS_IS_INITIALIZED
        if self._started_here:
            takes_turns = comm.rank == 0 and sharers > 1
            with bootstrap.turn_on_this_host() if takes_turns else contextlib.nullcontext():
                bootstrap.start(comm, one_host, gpu.enter)
            atexit.register(_skip_exit_handlers)
        elif (nvshmem.my_pe(), nvshmem.n_pes()) != (comm.rank, comm.size):
            raise Error(
                f"NVSHMEM is already running with this process as rank {nvshmem.my_pe()} of "
                f"{nvshmem.n_pes()}, but comm has it as rank {comm.rank} of {comm.size}: "
                "its allocations involve all of its ranks, so comm must have them all, in order"
            )

    @cached_property
    def mapped(self) -> list[list[bool]]:
        """For each rank, whether it can map each rank's memory."""
        probe = _collectives().nvshmem_malloc(_PROBE_BYTES)
        if not all(gather(self._comm, "allocating a probe", probe != 0)):
            raise Error("NVSHMEM's heap is full: raise NVSHMEM_SYMMETRIC_SIZE, or free memory")
        own = [nvshmem.ptr(probe, rank) != 0 for rank in range(self._comm.size)]
        _collectives().nvshmem_free(probe)
        return gather(self._comm, "mapping peers", own)

    def admit(self, module: int) -> None:
        """Hands NVSHMEM's state to a CUmodule that was linked with its device library."""
        if module not in self._modules:
            nvshmem.cumodule_init(module)
            self._modules.add(module)

    def allocate(self, nbytes: int, sharers: int, *, outlives_heap: bool = False) -> Region | None:
        """None if any rank is out of memory. `sharers` ranks allocate on this GPU.

        A region that `outlives_heap` is one that users' arrays point into.
        """
        self._free_dropped_regions()
        # Asked first, because NVSHMEM ends the process when it cannot grow its heap.
        free_bytes, _ = cupy.cuda.runtime.memGetInfo()
        fits = nbytes <= free_bytes // sharers + self._spare_bytes
        if not all(gather(self._comm, "looking for memory", fits)):
            return None
        address = _collectives().nvshmem_malloc(nbytes)
        self._spare_bytes = max(0, self._spare_bytes - nbytes)
        if not all(gather(self._comm, "allocating a buffer", address != 0)):
            return None
        region = Region([nvshmem.ptr(address, rank) for rank in range(self._comm.size)])
        self._allocations += 1
        self._regions[self._allocations] = _Allocation(
            address, nbytes, weakref.ref(region), outlives_heap
        )
        return region

    def _free_dropped_regions(self) -> None:
        """Freeing is collective, so it is done here and never when a region is dropped."""
        dropped = [number for number, held in self._regions.items() if held.region() is None]
        by_all = set.intersection(*map(set, gather(self._comm, "freeing buffers", dropped)))
        for number in sorted(by_all):
            address, nbytes, *_ = self._regions.pop(number)
            _collectives().nvshmem_free(address)
            self._spare_bytes += nbytes

    def close(self) -> None:
        self._free_dropped_regions()
        if self._started_here and not any(held.outlives_heap for held in self._regions.values()):
            for module in self._modules:
                nvshmem.cumodule_finalize(module)
            _collectives().nvshmemx_hostlib_finalize()
            atexit.unregister(_skip_exit_handlers)
