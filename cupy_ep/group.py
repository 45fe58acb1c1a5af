"""The ranks that exchange tokens, one process each."""

from __future__ import annotations

import socket
from typing import Any

from .calls.endpoint import Endpoint
from .config import Config, check_config, no_room_for_direct, out_of_memory
from .errors import ConfigMismatchError, Error
from .runtime.communicators import Communicator, as_communicator, gather
from .runtime.devices import choose_gpu, count_gpus
from .runtime.symmetric import Heap

_FIELDS_THAT_MAY_DIFFER = ("num_sms", "timeout")


def init(comm: Any = None) -> Group:
    """Starts NVSHMEM, or joins it if it is running. Collective.

    A process that already uses a GPU keeps it. The others take their host's GPUs in rank order.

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
    """

    def __init__(self, comm: Communicator) -> None:
        count_gpus()
        self.rank, self.size = comm.rank, comm.size
        self._comm = comm
        self._endpoints: list[Endpoint] = []
        self._buffers_made = 0
        self._in_step = True

        host = socket.gethostname()
        hosts = gather(comm, "starting", host)
        self._gpu = choose_gpu(local_rank=hosts[: self.rank].count(host))
        place = [host, self._gpu.pci_address]
        self._sharers = gather(comm, "choosing a GPU", place).count(place)
        self._heap: Heap | None = Heap(comm, one_host=len(set(hosts)) == 1)

    def close(self) -> None:
        """Closes the group's buffers and, if `init` started it, NVSHMEM. Collective.

        After a lost peer or an exception it is not: NVSHMEM is then left to the process's exit.
        """
        if self._heap is None:
            return
        self._gpu.synchronize("close()")
        heap, self._heap = self._heap, None
        for endpoint in self._endpoints:
            endpoint.close()
        if self._in_step and not any(endpoint.has_lost_peer for endpoint in self._endpoints):
            heap.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is not None:
            self._give_up()
        self.close()

    def _give_up(self) -> None:
        """Stops waiting for the other ranks, on the GPU and in `close`."""
        self._in_step = False
        for endpoint in self._endpoints:
            endpoint.cancel_waits()

    def _connect(self, config: Config) -> Endpoint:
        """Collective. Whatever goes wrong here, goes wrong on every rank."""
        check_config(config)
        heap = self._open_heap()
        self._gpu.synchronize("making a Buffer")
        fields = {k: v for k, v in vars(config).items() if k not in _FIELDS_THAT_MAY_DIFFER}
        _require_same("configs", self._comm, fields)
        nbytes = config.buffer_bytes(self.size)

        with self._gpu.current():
            region = heap.allocate(nbytes, self._sharers)
            if region is None:
                raise out_of_memory(config, self.size, self._sharers)
            endpoint = Endpoint(
                config, self._gpu, self.rank, region.addresses, region, self._sharers
            )
        # No rank may send until every rank's flags are zero.
        self._gpu.synchronize("making a Buffer")
        unmapped = [peer for peer, address in enumerate(region.addresses) if not address]
        for rank, peers in enumerate(gather(self._comm, "mapping peers", unmapped)):
            if peers:
                raise Error(
                    f"rank {rank} cannot map the memory of ranks {peers}: all ranks must be on one "
                    "node, with peer access between their GPUs"
                )
        self._endpoints = [e for e in self._endpoints if not e.is_closed or e.has_lost_peer]
        self._endpoints.append(endpoint)
        self._buffers_made = endpoint.number = self._buffers_made + 1
        return endpoint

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
