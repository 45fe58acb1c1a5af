"""NVSHMEM: starting it, and memory that every rank maps."""

import os
import weakref
from typing import NamedTuple

import numpy as np

from ..errors import Error
from .communicators import Communicator, gather
from .libraries import cupy, nvshmem, pathfinder

# For ranks on one host: no network transport, and no socket that another host can reach.
ONE_HOST_SETTINGS = {"NVSHMEM_REMOTE_TRANSPORT": "none", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo"}


class Region:
    """The same allocation on every rank. It is freed some time after all have dropped it."""

    def __init__(self, addresses: list[int]) -> None:
        self.addresses = addresses  # As mapped here; 0 for a peer that cannot be mapped.


class _Allocation(NamedTuple):
    address: int
    nbytes: int
    region: weakref.ref[Region]
    outlives_heap: bool


class Heap:
    """Every method is collective."""

    def __init__(self, comm: Communicator, one_host: bool) -> None:
        self._comm = comm
        self._allocations = 0
        self._spare_bytes = 0  # Freed, and still part of the heap.
        self._regions: dict[int, _Allocation] = {}
        pathfinder.load_nvidia_dynamic_lib("nvshmem_host")
        self._started_here = nvshmem.init_status() < nvshmem.Init_status.STATUS_IS_INITIALIZED
        if self._started_here:
            self._start(one_host)
        elif (nvshmem.my_pe(), nvshmem.n_pes()) != (comm.rank, comm.size):
            raise Error(
                f"NVSHMEM is already running with this process as rank {nvshmem.my_pe()} of "
                f"{nvshmem.n_pes()}, but comm has it as rank {comm.rank} of {comm.size}"
            )

    def _start(self, one_host: bool) -> None:
        if one_host:
            for name, value in ONE_HOST_SETTINGS.items():
                os.environ.setdefault(name, value)
        unique_id = nvshmem.uniqueid()
        id_bytes = unique_id._data.view(np.uint8)
        if self._comm.rank == 0:
            nvshmem.get_uniqueid(unique_id.ptr)
        id_bytes[:] = gather(self._comm, "starting NVSHMEM", id_bytes.tolist())[0]
        attributes = nvshmem.InitAttr()
        nvshmem.set_attr_uniqueid_args(
            self._comm.rank, self._comm.size, unique_id.ptr, attributes.ptr
        )
        nvshmem.hostlib_init_attr(nvshmem.Flags.INIT_WITH_UNIQUEID, attributes.ptr)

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
        address = nvshmem.malloc(nbytes)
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
            nvshmem.free(address)
            self._spare_bytes += nbytes

    def close(self) -> None:
        self._free_dropped_regions()
        if self._started_here and not any(held.outlives_heap for held in self._regions.values()):
            nvshmem.hostlib_finalize()
