"""The ranks that exchange tokens, one process each."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import socket
import sys
import warnings
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from .calls import health
from .calls.endpoint import Endpoint, cancelling
from .calls.turns import WHOLE
from .compilers import untraced
from .config import Config, check_config, geometry_of, no_room_for_direct, out_of_memory
from .errors import ConfigMismatchError, Error
from .plan.builds import QUIET
from .plan.checks import check_integer
from .plan.nodes import Nodes, first_unmapped_pair, largest_node_size
from .plan.sizes import ArenaLayout
from .runtime import bootstrap, captures, deadlines
from .runtime.collectives import Collectives
from .runtime.communicators import Communicator, as_communicator, launchers_local_rank, local_rank
from .runtime.devices import choose_gpu, gpu_in_use
from .runtime.libraries import cupy
from .runtime.settings import Place
from .runtime.streams import RelaxedCapture
from .runtime.symmetric import Heap, NoRoomError, Reserve

_FIELDS_THAT_MAY_DIFFER = ("num_sms", "timeout")
# Hosts are further apart than kernels, so a short timeout does not hold for their meetings.
_LEAST_SECONDS_TO_MEET = 5


@untraced
def init(comm: Any = None) -> Group:
    """Starts NVSHMEM, or joins it if it is running. Collective.

    A process that already uses a GPU keeps it. The others take the GPU of their local rank.

    Args:
        comm: An mpi4py communicator, a torch.distributed group, or any object with `rank`, `size`
            and `all_gather(bytes) -> list[bytes]`. By default the launcher's world, else one rank.
    """
    return Group(as_communicator(comm))


@untraced
class Group:
    """Comes from `init` or `spawn`. A context manager.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
        ranks_per_node: The longest runs of ranks that all map each other's memory.
    """

    def __init__(self, comm: Communicator) -> None:
        self.rank, self.size = comm.rank, comm.size
        comm = comm._ranks.comm if isinstance(comm, Group) else comm
        self._ranks: Collectives = Collectives(comm)
        ranks = self._ranks
        self._endpoints: weakref.WeakSet[Endpoint] = weakref.WeakSet()
        # One that was dropped may have left calls on the GPU, which can wait or go wrong.
        self._closed: list[Endpoint] = []
        self._buffers_made = 0
        self._in_step = True
        self._timeouts: set[float] = set()

        # NCCL gathers on the current GPU, so there the choice cannot wait for a first gather.
        if (early := getattr(comm, "gpu_for_gathering", None)) is not None:
            ranks.device = choose_gpu(early).index
        else:
            ranks.device = gpu_in_use()
        with ranks.together("starting"):
            ranks.patience = deadlines.patience()
            by_rank = ranks.gather("numbering", [socket.gethostname(), launchers_local_rank()])
            self._gpu = gpu = choose_gpu(local_rank(self.rank, by_rank))
            ranks.device = gpu.index
            gpu.require_no_capture("init()")
            self._places = [Place(*one) for one in ranks.gather("choosing GPUs", Place.of(gpu))]
            heap = Heap.join(ranks, gpu, self._places)
            heap.groups_made = number = 1 + max(ranks.gather("counting groups", heap.groups_made))
        # In the names of its steps, so that ranks cannot take one group's for another's.
        self._label = f" in group {number}" if number > 1 else ""
        heap.groups.add(self)
        self._heap: Heap | None = heap
        self._sharers = heap.sharers
        self._most_sharers = max(
            sum(map(one.shares_gpu_with, self._places)) for one in self._places
        )
        self.ranks_per_node = largest_node_size(heap.mapped)

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, through the host. Collective."""

        def as_text() -> str:
            if not isinstance(data, bytes):
                raise TypeError(f"data must be bytes, got {type(data).__name__}")
            return data.hex()

        return [*map(bytes.fromhex, self._ranks.at_once(f"gathering{self._label}", as_text))]

    def reserve(self, nbytes: int, ranks_per_node: int | None = None) -> Reserve | None:
        """Memory set aside for `Buffer(reserve=)`, or None if there is no room. Collective.

        A buffer that fits in a reserve can be made during a capture, if it has this
        `ranks_per_node`. Each takes its part for good: all is freed when the reserve has been
        dropped and its buffers closed.
        """
        with self._together("reserving memory", None) as heap:
            nbytes = check_integer("nbytes", nbytes, 0, None)
            node_size = self.ranks_per_node if ranks_per_node is None else ranks_per_node
            node_size = min(check_integer("ranks_per_node", node_size, 1, None), self.size)
            self._gpu.synchronize("reserve()")
            if not (nbytes := min(self._ranks.gather("comparing reserves", nbytes))):
                return None
            try:
                region = heap.allocate(self._ranks, nbytes)
            except NoRoomError:
                return None
            cupy.cuda.runtime.memset(region.addresses[self.rank], 0, nbytes)
            self._admit(heap, nodes := Nodes(self.size, node_size))
            self._gpu.synchronize("reserve()")
            return Reserve(heap, region, nbytes, nodes)

    def close(self) -> None:
        """Closes the group's buffers. Collective.

        NVSHMEM ends with the last group, if `init` started it and its memory is no longer used.
        After a lost peer or an exception it is not collective, and NVSHMEM goes on running. So it
        does, with a warning, if a rank does not come within the buffers' `timeout`.
        """
        if self._heap is None:
            return
        if not (heap := self._heap).is_stuck():
            self._synchronize("close()")
        self._heap = None
        heap.groups.discard(self)
        for endpoint in [*self._endpoints]:
            endpoint.close()
        if not self._in_step or heap.is_stuck() or any(one.has_lost_peer for one in self._closed):
            return
        try:
            seconds = max(self._timeouts, default=Config.timeout)
            with self._gpu.current(), self._ranks.together(f"closing{self._label}", seconds):
                heap.release(self._ranks)
        except Exception as error:  # Also the communicator's own, if a rank has died.
            warnings.warn(f"rank {self.rank} closed its group alone: {error}", stacklevel=3)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is not None:
            self._give_up()
        self.close()

    def _give_up(self) -> None:
        """Stops waiting for the other ranks, on the GPU and in `close`."""
        self._in_step = False
        for endpoint in [*self._endpoints, *self._closed]:
            endpoint.cancel_waits()

    def _synchronize(self, action: str) -> None:
        closed = self._closed.copy()
        self._gpu.synchronize(action, cancelling([*self._endpoints, *closed]))
        for endpoint in closed:
            if not endpoint.has_lost_peer:
                self._closed.remove(endpoint)
            endpoint.warn_of_unchecked_error()

    @contextlib.contextmanager
    def _together(self, step: str, timeout: float | None) -> Iterator[Heap]:
        """A collective step, which all ranks have to reach within a buffer's `timeout`."""
        heap = self._open_heap()
        least = self._ranks.patience if deadlines.PATIENCE in os.environ else _LEAST_SECONDS_TO_MEET
        seconds = timeout and max(timeout, least)
        with self._gpu.current(), self._ranks.together(step + self._label, seconds):
            if heap.is_stuck():
                raise Error("NVSHMEM still waits for a rank that was lost: restart the processes")
            yield heap

    def _connect(
        self, config: Config, reserve: Reserve | None = None, arena: ArenaLayout | None = None
    ) -> Endpoint:
        """Collective, except during a capture for a buffer that fits in `reserve`."""
        if reserve is not None and captures.is_capturing(self._gpu.index):
            with self._gpu.current(), RelaxedCapture():
                endpoint = self._new_endpoint(
                    self._open_heap(), config, reserve, arena, is_alone=True
                )
        else:
            timeout = config.timeout if isinstance(config, Config) else Config.timeout
            # Its end also keeps any rank from sending before every rank's flags are zero.
            with self._together("making a Buffer", timeout) as heap:
                endpoint = self._new_endpoint(heap, config, reserve, arena, is_alone=False)
        self._endpoints.add(endpoint)
        self._timeouts.add(config.timeout)
        self._buffers_made = endpoint.number = self._buffers_made + 1
        endpoint.closed_ones = self._closed
        return endpoint

    def _new_endpoint(
        self,
        heap: Heap,
        config: Config,
        reserve: Reserve | None,
        arena: ArenaLayout | None,
        *,
        is_alone: bool,
    ) -> Endpoint:
        check_config(config)
        if reserve is not None and not (isinstance(reserve, Reserve) and reserve.heap is heap):
            raise ValueError(f"reserve must come from this group's reserve(), got {reserve!r}")
        if not is_alone:
            self._synchronize("making a Buffer")
            fields = {k: v for k, v in vars(config).items() if k not in _FIELDS_THAT_MAY_DIFFER}
            self._require_same("configs", fields | {"the reserve's room": reserve and reserve.room})

        config = _with_nodes(config, heap.mapped)
        geometry = geometry_of(config, self.size, arena)
        nbytes, nodes = geometry.buffer_bytes, geometry.nodes
        make = partial(
            Endpoint,
            config,
            self._gpu,
            self.rank,
            nvshmem=True,
            most_sharers=self._most_sharers,
            arena=arena,
        )
        if reserve and reserve.fits(nbytes, nodes):
            return make(reserve.take(nbytes), reserve, self._sharers, is_zeroed=True)

        self._gpu.require_no_capture("making a Buffer")
        self._admit(heap, nodes)
        try:
            region = heap.allocate(self._ranks, nbytes)
        except NoRoomError as remedy:
            raise out_of_memory(geometry, self._sharers, str(remedy)) from None
        return make(region.addresses, region, self._sharers)

    def _admit(self, heap: Heap, nodes: Nodes) -> None:
        """Not left to the first call, which may be captured: NVSHMEM synchronizes."""
        if nodes.has_network:
            heap.admissions.admit(QUIET)

    def _reset(self, endpoint: Endpoint) -> None:
        # Ranks learn of a lost peer up to three timeouts apart.
        timeout = endpoint.config.timeout * (3 if endpoint.has_lost_peer else 1)
        with self._together(f"resetting buffer {endpoint.number}", timeout):
            latest_calls = self._ranks.gather("comparing calls", health.settle(endpoint))
            health.restart([endpoint], latest_calls)
            endpoint.turn.started = WHOLE  # Until every rank is known to have restarted.
        endpoint.turn.started = None

    def _share(self, description: str, nbytes: int) -> tuple[list[int], Any]:
        """The memory of a direct result, inside `_together`."""
        self._require_same("direct results", {"the format": description})
        try:
            region = self._open_heap().allocate(self._ranks, nbytes)
        except NoRoomError as remedy:
            raise no_room_for_direct(description, nbytes, self._sharers, str(remedy)) from None
        return region.addresses, region

    def _open_heap(self) -> Heap:
        if self._heap is None:
            raise Error("this group is closed")
        return self._heap

    def _require_same(self, what: str, fields: dict[str, Any]) -> None:
        by_rank, differences = self._ranks.gather(f"comparing {what}", fields), []
        for name in fields:
            values = [theirs[name] for theirs in by_rank]
            if other := next((rank for rank, value in enumerate(values) if value != values[0]), 0):
                differences.append(
                    f"{name} is {values[0]!r} on rank 0 and {values[other]!r} on rank {other}"
                )
        if differences:
            raise ConfigMismatchError(f"the ranks' {what} differ: {'; '.join(differences)}")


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


def give_up_all() -> None:
    """Every open group stops waiting for the other ranks."""
    for group in [*Heap.running.groups] if Heap.running else ():
        group._give_up()


# Registered on import, so that it runs after the program's own exit functions.
@atexit.register
def _end_with_the_process() -> None:
    """Not collective, since the other ranks may have gone."""
    start, heap = bootstrap.Start.latest, Heap.running
    if not (owner := heap or start) or owner.process != os.getpid() or (heap and heap.is_stuck()):
        return
    if hasattr(sys, "last_value"):  # The process ends by an exception.
        give_up_all()
    if heap:
        for group in [*heap.groups]:
            group._heap = None
        try:
            heap.gpu.synchronize("exit")  # The peers may need the calls that are still enqueued.
        except RuntimeError:  # With a dead context, NVSHMEM would exit with a code of its own.
            return
    if start:
        start.abandon()
