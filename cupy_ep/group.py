"""The ranks that exchange tokens, one process each."""

from __future__ import annotations

import dataclasses
import socket
import warnings
from collections.abc import Callable
from typing import Any

from .calls import health
from .calls.endpoint import Endpoint, cancelling
from .config import Config, check_config, no_room_for_direct, out_of_memory
from .errors import ConfigMismatchError, Error
from .plan.checks import check_integer
from .plan.constants import linked_kernels
from .plan.nodes import Nodes, first_unmapped_pair, largest_node_size
from .plan.sizes import Geometry
from .runtime import captures
from .runtime.communicators import Communicator, as_communicator, gather, local_rank
from .runtime.deadlines import attempt
from .runtime.devices import choose_gpu, count_gpus
from .runtime.libraries import cupy
from .runtime.streams import RelaxedCapture
from .runtime.symmetric import Heap, Reserve

_FIELDS_THAT_MAY_DIFFER = ("num_sms", "timeout")
_SECONDS_TO_FINALIZE = 120


def init(comm: Any = None) -> Group:
    """Starts NVSHMEM, or joins it if it is running. Collective.

    A process that already uses a GPU keeps it. The others take the GPU of their local rank.

    Args:
        comm: An mpi4py communicator, a torch.distributed group, or any object with `rank`, `size`
            and `all_gather(bytes) -> list[bytes]`. By default the launcher's world, else one rank.
    """
    return Group(as_communicator(comm))


class Group:
    """Comes from `init` or `spawn`. A context manager.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
        ranks_per_node: The longest runs of ranks that all map each other's memory.
    """

    def __init__(self, comm: Communicator) -> None:
        count_gpus()
        self.rank, self.size = comm.rank, comm.size
        self._comm = comm
        self._endpoints: list[Endpoint] = []
        self._buffers_made = 0
        self._in_step = True
        self._timeouts: set[float] = set()

        host = socket.gethostname()
        hosts = gather(comm, "starting", host)
        self._gpu = choose_gpu(local_rank(comm, hosts))
        place = [host, self._gpu.pci_address]
        self._sharers = gather(comm, "choosing a GPU", place).count(place)
        self._heap: Heap | None = Heap(comm, self._gpu, len(set(hosts)) == 1, self._sharers)
        self.ranks_per_node = largest_node_size(self._heap.mapped)

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, through the host. Collective."""
        if not isinstance(data, bytes):
            raise TypeError(f"data must be bytes, got {type(data).__name__}")
        return [bytes.fromhex(own) for own in gather(self._comm, "in all_gather", data.hex())]

    def reserve(self, nbytes: int, ranks_per_node: int | None = None) -> Reserve | None:
        """Memory set aside for `Buffer(reserve=)`, or None if there is no room. Collective.

        A buffer that fits in a reserve can be made during a capture, if it has this
        `ranks_per_node`. Each takes its part for good: all is freed when the reserve has been
        dropped and its buffers closed.
        """
        nbytes = check_integer("nbytes", nbytes, 0, None)
        node_size = self.ranks_per_node if ranks_per_node is None else ranks_per_node
        node_size = min(check_integer("ranks_per_node", node_size, 1, None), self.size)
        heap = self._open_heap()
        self._gpu.synchronize("reserve()")
        nbytes = min(gather(self._comm, "reserving memory", nbytes))
        with self._gpu.current():
            if not nbytes or not (region := heap.allocate(nbytes, self._sharers)):
                return None
            cupy.cuda.runtime.memset(region.addresses[self.rank], 0, nbytes)
            self._admit(heap, nodes := Nodes(self.size, node_size))
        self._gpu.synchronize("reserve()")
        gather(self._comm, "finishing a reserve")
        return Reserve(heap, region, nbytes, nodes)

    def close(self) -> None:
        """Closes the group's buffers and, if `init` started it, NVSHMEM. Collective.

        After a lost peer or an exception it is not: NVSHMEM is then left to the process's exit.
        So it is, with a warning, if a rank does not come within the buffers' `timeout`.
        """
        if self._heap is None:
            return
        self._gpu.synchronize("close()", cancelling(self._endpoints))
        heap, self._heap = self._heap, None
        for endpoint in self._endpoints:
            endpoint.close()
        if not self._in_step or any(endpoint.has_lost_peer for endpoint in self._endpoints):
            return
        # The second step too can lack a rank: one that has just given up on the first.
        patience = max(self._timeouts, default=Config.timeout)
        problem = self._attempt(lambda: gather(self._comm, "closing"), patience)
        if problem := problem or self._attempt(heap.close, _SECONDS_TO_FINALIZE):
            warnings.warn(f"rank {self.rank} closed its group alone: {problem}", stacklevel=2)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is not None:
            self._give_up()
        self.close()

    def _attempt(self, step: Callable[[], object], seconds: float) -> str | None:
        def on_gpu() -> None:
            self._gpu.enter()
            step()

        return attempt(on_gpu, seconds)

    def _give_up(self) -> None:
        """Stops waiting for the other ranks, on the GPU and in `close`."""
        self._in_step = False
        for endpoint in self._endpoints:
            endpoint.cancel_waits()

    def _connect(self, config: Config, reserve: Reserve | None = None) -> Endpoint:
        """Collective. Whatever goes wrong here, goes wrong on every rank.

        A buffer that fits in `reserve` can be made during a capture, in which ranks cannot meet.
        """
        check_config(config)
        heap = self._open_heap()
        if reserve is not None and not (isinstance(reserve, Reserve) and reserve.heap is heap):
            raise ValueError(f"reserve must come from this group's reserve(), got {reserve!r}")
        if not (reserve and captures.is_capturing(self._gpu.index)):
            self._gpu.synchronize("making a Buffer")
            fields = {k: v for k, v in vars(config).items() if k not in _FIELDS_THAT_MAY_DIFFER}
            fields["the room in the reserve"] = reserve and reserve.room
            _require_same("configs", self._comm, fields)

        with self._gpu.current(), RelaxedCapture():
            config = _with_nodes(config, heap.mapped)
            nbytes = config.buffer_bytes(self.size)
            if reserve and (
                addresses := reserve.take(nbytes, Geometry.of(config, self.size).nodes)
            ):
                where = self._gpu, self.rank, addresses, reserve, self._sharers
                endpoint = Endpoint(config, *where, nvshmem=True, is_zeroed=True)
            else:
                endpoint = self._allocate(heap, config, nbytes)
        self._endpoints = [e for e in self._endpoints if not e.is_closed or e.has_lost_peer]
        self._endpoints.append(endpoint)
        self._timeouts.add(config.timeout)
        self._buffers_made = endpoint.number = self._buffers_made + 1
        return endpoint

    def _allocate(self, heap: Heap, config: Config, nbytes: int) -> Endpoint:
        self._gpu.require_no_capture("making a Buffer")
        region = heap.allocate(nbytes, self._sharers)
        if region is None:
            raise out_of_memory(config, self.size, self._sharers)
        where = self._gpu, self.rank, region.addresses, region, self._sharers
        endpoint = Endpoint(config, *where, nvshmem=True)
        self._admit(heap, endpoint.geometry.nodes)
        # No rank may send until every rank's flags are zero.
        gather(self._comm, "finishing a buffer")
        return endpoint

    def _admit(self, heap: Heap, nodes: Nodes) -> None:
        """Collective. Not left to the first call, which may be captured: NVSHMEM synchronizes."""
        modules, problem = [], None
        try:
            modules = [self._gpu.module_of(kernel) for kernel in linked_kernels(nodes)]
        except Error as error:
            problem = f"rank {self.rank}: {error}"
        if problem := next(filter(None, gather(self._comm, "linking", problem)), None):
            raise Error(problem)
        for module in modules:
            heap.admit(module)

    def _reset(self, endpoint: Endpoint) -> None:
        step = f"resetting buffer {endpoint.number}"
        health.restart([endpoint], gather(self._comm, step, health.settle(endpoint)))
        gather(self._comm, "finishing a reset")

    def _share(self, description: str, nbytes: int) -> tuple[list[int], Any]:
        """Collective: the memory of a direct result."""
        heap = self._open_heap()
        _require_same("direct results", self._comm, {"the format": description})
        region = heap.allocate(nbytes, self._sharers, outlives_heap=True)
        if region is None:
            raise no_room_for_direct(description, nbytes, self._sharers)
        return region.addresses, region

    def _open_heap(self) -> Heap:
        if self._heap is None:
            raise Error("this group is closed")
        return self._heap


def _with_nodes(config: Config, mapped: list[list[bool]]) -> Config:
    """Checks `ranks_per_node`, or fills it in if the ranks are on several nodes."""
    largest = largest_node_size(mapped)
    if config.ranks_per_node is None:
        is_one_node = largest == len(mapped)
        return config if is_one_node else dataclasses.replace(config, ranks_per_node=largest)
    if pair := first_unmapped_pair(mapped, config.ranks_per_node):
        raise ValueError(
            f"ranks_per_node={config.ranks_per_node} puts ranks {pair[0]} and {pair[1]} on one "
            f"node, but they cannot map each other's memory: pass {largest}, or None to detect it"
        )
    return config


def _require_same(what: str, comm: Communicator, fields: dict[str, Any]) -> None:
    by_rank, differences = gather(comm, f"comparing {what}", fields), []
    for name in fields:
        values = [theirs[name] for theirs in by_rank]
        if other := next((rank for rank, value in enumerate(values) if value != values[0]), 0):
            differences.append(
                f"{name} is {values[0]!r} on rank 0 and {values[other]!r} on rank {other}"
            )
    if differences:
        raise ConfigMismatchError(f"the ranks' {what} differ: {'; '.join(differences)}")
