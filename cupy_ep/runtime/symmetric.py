"""NVSHMEM's symmetric memory, and its one owner in the process."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

from ..errors import Error, PeerTimeoutError
from ..plan.nodes import Nodes
from ..plan.sizes import round_up
from . import bootstrap, deadlines
from .admissions import Admissions
from .collectives import Collectives
from .devices import Gpu
from .growth import ALIGNMENT, HeapMap
from .libraries import checked, cupy, driver, nvshmem, nvshmem_host
from .settings import GRANULARITY, NO_IDLE_PROXY, Place, bytes_in, choose_settings

_MIB = 1 << 20
_DEFAULT_GRANULARITY, _DEFAULT_LARGEST_HEAP = 512 * _MIB, 128 << 30
# Left to each rank, for the kernels that it has yet to load and for what NVSHMEM keeps elsewhere.
_SPARE_BYTES = 128 * _MIB
_SECONDS_TO_RETURN = 3


_lock = threading.Lock()


@contextlib.contextmanager
def _exclusively() -> Iterator[None]:
    """Threads that waited for their turns would get them in another order on each rank."""
    if not _lock.acquire(blocking=False):
        raise Error("another thread is starting, allocating or ending NVSHMEM: take turns")
    try:
        yield
    finally:
        _lock.release()


class NoRoomError(Error):
    """On every rank. Its text is the remedy."""


class Region:
    """The same allocation on every rank. It is freed some time after all have dropped it."""

    def __init__(self, addresses: list[int]) -> None:
        self.addresses = addresses  # As mapped here; 0 for a peer that cannot be mapped.


class Reserve:
    """A zeroed region that is handed out in pieces, each once. All ranks must ask alike."""

    def __init__(self, heap: Heap, region: Region, nbytes: int, nodes: Nodes) -> None:
        """The heap is ready to admit, during a capture, kernels that cross between `nodes`."""
        self.heap, self.room, self._nodes = heap, nbytes, nodes
        self._region, self._used = region, 0

    def fits(self, nbytes: int, nodes: Nodes) -> bool:
        return nbytes <= self.room and (nodes == self._nodes or not nodes.has_network)

    def take(self, nbytes: int) -> list[int]:
        first = self._used
        self._used, self.room = first + nbytes, self.room - nbytes
        return [address and address + first for address in self._region.addresses]


class Heap:
    """It keeps NVSHMEM running while any rank has an open group, or a region.

    Allocating and freeing are collective, so neither is done when a region is dropped. A method
    that takes `ranks` is collective, and is called inside their `together`.

    Attributes:
        groups: The open ones.
        groups_made: So far, on this rank.
        process: The id of the one that it belongs to, and not of a fork.
        mapped: For each rank, whether it can map each rank's memory.
    """

    running: ClassVar[Heap | None] = None

    @classmethod
    @_exclusively()
    def join(cls, ranks: Collectives, gpu: Gpu, places: Sequence[Place]) -> Heap:
        """The process's, for which NVSHMEM is started unless it is running."""
        start, is_running = bootstrap.Start.latest, bootstrap.is_running()
        if start and not cls.running and start.has_left_traces:
            raise Error("NVSHMEM has failed to start in this process, and cannot try again")
        if not is_running:
            cls.running = bootstrap.Start.latest = None
        elif cls.running and cls.running._memory_id != _memory_id(cls.running._first_address):
            cls.running = None  # The application has ended its NVSHMEM, and started another.
        own = is_running and [nvshmem.my_pe(), nvshmem.n_pes(), cls.running and cls.running._name]
        by_rank = ranks.gather("looking for NVSHMEM", own)
        if any(by_rank):
            _require_one_nvshmem(by_rank)
        if cls.running is None:
            sharers = sum(map(places[ranks.rank].shares_gpu_with, places))
            start = None if is_running else _start(ranks, places, sharers)
            cls.running = cls(ranks, gpu, sharers, start)
        elif cls.running.gpu is not gpu:
            raise Error(f"NVSHMEM is already running on GPU {cls.running.gpu.index}: use that one")
        return cls.running

    def __init__(
        self, ranks: Collectives, gpu: Gpu, sharers: int, start: bootstrap.Start | None
    ) -> None:
        """`sharers` ranks use this GPU. Without a `start`, NVSHMEM is the application's."""
        self.gpu, self.sharers, self.process, self.groups_made = gpu, sharers, os.getpid(), 0
        self._collective: deadlines.Background | None = None  # The latest.
        self.groups: weakref.WeakSet[Any] = weakref.WeakSet()
        self._start, self._name = start, ranks.gather("naming NVSHMEM", uuid.uuid4().hex)[0]
        self._sizes: dict[int, int] = {}  # By address.
        self._regions: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
        self.admissions = Admissions(gpu)
        gpu.admit = self.admissions.admit

        probe = self._run(ranks, "allocating a probe", partial(nvshmem_host().nvshmem_malloc, _MIB))
        if not probe:
            raise Error("NVSHMEM's heap is full: raise NVSHMEM_SYMMETRIC_SIZE, or free memory")
        self._first_address, self._memory_id = probe, _memory_id(probe)
        own = [nvshmem.ptr(probe, rank) != 0 for rank in range(ranks.size)]
        self.mapped: list[list[bool]] = ranks.gather("mapping peers", own)
        settings = start.settings if start else os.environ
        self._largest = bytes_in(settings, "NVSHMEM_MAX_MEMORY_PER_GPU", _DEFAULT_LARGEST_HEAP)
        self._map = None  # For a heap of a fixed size, which refuses by itself.
        if _is_virtual(probe):
            first, nbytes = _mapping_at(probe + _MIB - 1)
            # A power of two that divides every mapping. The settings alone may not be NVSHMEM's.
            most = max(bytes_in(settings, GRANULARITY, 0), _DEFAULT_GRANULARITY)
            self._map = HeapMap(probe, first + nbytes, min(nbytes & -nbytes, most), not start)
        self._run(ranks, "freeing a probe", partial(nvshmem_host().nvshmem_free, probe))

    def is_stuck(self) -> bool:
        """Whether one of NVSHMEM's collectives does not return, after a timeout or a Ctrl-C."""
        return self._collective is not None and not self._collective.ends_within(_SECONDS_TO_RETURN)

    @_exclusively()
    def allocate(self, ranks: Collectives, nbytes: int) -> Region:
        nbytes = round_up(nbytes, ALIGNMENT)
        self.admissions.settle()
        self._free_dropped_regions(ranks)
        if self._map:
            may_allocate = "nvshmem.core" in sys.modules
            self._map.is_shared |= any(ranks.gather("looking for other users", may_allocate))
        if self._sizes and not (self._map and self._map.fit(nbytes, self._sizes)):
            self._collect_garbage()
            self._free_dropped_regions(ranks)
        growth = self._map.growth(nbytes, self._sizes) if self._map else 0
        remedies = ranks.gather("looking for memory", growth and self._remedy_for(growth))
        if remedy := next(filter(None, remedies), None):
            raise NoRoomError(remedy)

        address = self._run(ranks, "allocating", partial(self._malloc, nbytes, growth))
        if not address:
            raise NoRoomError("raise NVSHMEM_SYMMETRIC_SIZE: NVSHMEM's heap cannot grow here")
        region = Region([nvshmem.ptr(address, rank) for rank in range(ranks.size)])
        self._regions[address] = region
        return region

    @_exclusively()
    def release(self, ranks: Collectives) -> None:
        """After a group has closed. Ends NVSHMEM, if it is ours and no longer used."""
        self._free_dropped_regions(ranks)
        if any(ranks.gather("counting NVSHMEM's users", len(self.groups) + len(self._sizes))):
            self._collect_garbage()
            self._free_dropped_regions(ranks)
        if any(ranks.gather("counting NVSHMEM's users", len(self.groups) + len(self._sizes))):
            return
        self.admissions.revoke()
        if self._start:
            self._run(ranks, "ending NVSHMEM", self._start.finalize)
        Heap.running = None

    def _collect_garbage(self) -> None:
        """A buffer that was dropped may be part of a cycle."""
        gc.collect()
        self.gpu.synchronize("freeing buffers")

    def _free_dropped_regions(self, ranks: Collectives) -> None:
        # By their order, since addresses differ from rank to rank.
        addresses = sorted(self._sizes)
        by_rank = ranks.gather("freeing buffers", [at in self._regions for at in addresses])
        for address, *is_used in zip(addresses, *by_rank, strict=True):
            if not any(is_used):
                self._run(ranks, "freeing", partial(self._free, address))

    def _remedy_for(self, growth: int) -> str | None:
        """None if the heap can grow by that much."""
        assert self._map is not None
        # One step more, for what lies before the map's start.
        if self._map.end - self._map.start + self._map.granularity + growth >= self._largest:
            return "raise NVSHMEM_MAX_MEMORY_PER_GPU"
        return _remedy_for_shortage(growth, self.sharers)

    def _malloc(self, nbytes: int, growth: int) -> int:
        """It keeps the books itself, as does `_free`, since Ctrl-C may end the wait for it."""
        host, heap = nvshmem_host(), self._map
        if heap and 0 < growth < round_up(nbytes, heap.granularity):
            # With every free block taken, the heap grows by only what its last one lacks.
            sizes = *heap.free_blocks(self._sizes).values(), growth
            for address in [host.nvshmem_malloc(size) for size in sizes]:
                host.nvshmem_free(address)
        if address := host.nvshmem_malloc(nbytes):
            if heap:
                heap.end = max(heap.end, sum(_mapping_at(address + nbytes - 1)))
                heap.is_shared |= address != heap.fit(nbytes, self._sizes)
            self._sizes[address] = nbytes
        return address

    def _free(self, address: int) -> None:
        nvshmem_host().nvshmem_free(address)
        del self._sizes[address]

    def _run(self, ranks: Collectives, step: str, collective: Callable[[], Any]) -> Any:
        """One of NVSHMEM's own, which has no deadline: so it starts only when all are here."""
        ranks.gather(step)
        self._collective = outcome = deadlines.Background(collective, self.gpu.index)
        if not outcome.ends_within(ranks.patience):
            raise PeerTimeoutError(f"no answer within {ranks.patience:g} s while {step}")
        return outcome.result()


def _start(ranks: Collectives, places: Sequence[Place], sharers: int) -> bootstrap.Start:
    settings = choose_settings(places, os.environ)
    if bootstrap.needs_proxy_to_exit():
        settings.pop(NO_IDLE_PROXY, None)
    first_step = bytes_in(os.environ | settings, GRANULARITY, _DEFAULT_GRANULARITY)
    if remedy := _remedy_for_shortage(first_step, sharers):
        raise Error(f"the GPU has no room to start NVSHMEM: {remedy}")
    takes_turns = ranks.rank == 0 and sharers > 1
    with bootstrap.turn_on_this_host() if takes_turns else contextlib.nullcontext():
        return bootstrap.Start(ranks, settings)


def _remedy_for_shortage(nbytes: int, sharers: int) -> str | None:
    free, needed = cupy.cuda.runtime.memGetInfo()[0], (nbytes + _SPARE_BYTES) * sharers
    if needed <= free:
        return None
    return (
        f"free memory, also what a framework's pool keeps: it takes {needed // _MIB} MiB, and "
        f"{free // _MIB} are free"
    )


def _require_one_nvshmem(by_rank: list[Any]) -> None:
    name = next(filter(None, by_rank))[2]
    for rank, theirs in enumerate(by_rank):
        if theirs != [rank, len(by_rank), name]:
            found = f"is rank {theirs[0]} of {theirs[1]} in one" if theirs else "has none"
            raise Error(
                f"NVSHMEM is already running, but not on just these {len(by_rank)} ranks in this "
                f"order: rank {rank} {found}. Its allocations involve all of its ranks, so pass "
                "their comm. One that cupy_ep started ends when its last group closes, unless a "
                "graph or a direct result still has its memory"
            )


def _is_virtual(address: int) -> bool:
    """Whether it was mapped by CUDA's virtual memory management, by which the heap can grow."""
    failed, handle = driver.cuMemRetainAllocationHandle(address)
    if not failed:
        checked(driver.cuMemRelease(handle))
    return not failed


def _memory_id(address: int) -> int | None:
    """CUDA gives no two allocations of a process the same."""
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
    failed, number = driver.cuPointerGetAttribute(attribute, address)
    return None if failed else int(number)


def _mapping_at(address: int) -> tuple[int, int]:
    start, size = checked(driver.cuMemGetAddressRange(address))
    return int(start), size
