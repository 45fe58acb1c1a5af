"""The host's side of one rank's buffer."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import itertools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..compilers import named
from ..config import Config, geometry_of
from ..errors import Error
from ..plan import exchange, status
from ..plan.builds import Builds
from ..plan.codes import Loss
from ..plan.sizes import ArenaLayout
from ..plan.state import host_structs, initial_state, restarted_state
from ..plan.traffic import Traffic
from ..plan.tuning import Tuning, sm_budget
from ..runtime.devices import Gpu
from ..runtime.libraries import cupy
from ..runtime.streams import RelaxedCapture
from ..runtime.submission import Submission
from ..runtime.waiting import Cancelling
from .siblings import Siblings
from .turns import WHOLE, Start, Turn, seen

_identities = itertools.count()


class Endpoint:
    """A rank's side of a buffer: its memory, its planner, its status and whose turn it is."""

    def __init__(
        self,
        config: Config,
        gpu: Gpu,
        rank: int,
        buffers: Sequence[int],
        memory: Any,
        sharers: int,
        *,
        nvshmem: bool,
        is_zeroed: bool = False,
        most_sharers: int | None = None,
        arena: ArenaLayout | None = None,
    ) -> None:
        """`buffers` has each rank's address as mapped here, and `memory` keeps them valid.

        `sharers` is the number of ranks whose kernels run on this GPU at the same time, and
        `most_sharers` the largest such number of any rank. With `nvshmem`, RDMA peers need not be
        mapped.
        """
        self.config = config
        self.gpu = gpu
        self.rank = rank
        self.geometry = geometry_of(config, len(buffers), arena)
        self.identity = next(_identities)
        # Compilers cache their code by it, so it tells all that decides the results' shapes.
        shapes = hashlib.sha256(repr((self.geometry, rank)).encode()).hexdigest()[:16]
        self.name = f"buffer {self.identity} ({shapes})"
        named[self.name] = self
        self.number = 0  # Among its group's buffers.
        self.closed_ones: list[Endpoint] | None = None  # Its group's list of closed ones.
        self.direct_results = 0  # Made so far.
        self.turn = Turn()
        self.scratch: Any = None  # Shared by all of the buffer's layers.
        self.hardware = gpu.hardware._replace(sms=max(1, gpu.sms // sharers))
        self.siblings: Siblings | None = None  # In a LocalCluster that can have long calls.
        # Whether a call on this rank alone waits for calls that the same process has yet to make.
        self.awaits_host = not nvshmem and len(buffers) > 1
        # Reentrant, so that a Ctrl-C that skips its release does not lock the thread out.
        self._lock = threading.RLock()
        self._pause_lock = threading.RLock()
        self._is_loss_reported = False

        status_type = host_structs(self.geometry)[1]
        pinned = cupy.cuda.alloc_pinned_memory(ctypes.sizeof(status_type))
        ctypes.memset(pinned.ptr, 0, ctypes.sizeof(status_type))
        self.status = status_type.from_address(pinned.ptr)
        self._status_memory = pinned
        self.memory: tuple[Any, ...] = memory, pinned

        self.address = buffers[rank]
        self._initial = initial_state(self.geometry, rank, buffers, nvshmem)
        # In memory that was zeroed beforehand, a peer's flag may be there already.
        if not is_zeroed:
            gpu.fill_with_zeros(self.address, self.geometry.buffer_offsets["outboxes"])
        self.write(self._initial)
        sms = exchange.Sms(
            sm_budget(gpu.sms, len(buffers) if self.awaits_host else sharers, config.num_sms),
            sm_budget(gpu.sms, sharers, config.num_sms),
            most_sharers or sharers,
        )
        builds = Builds(self.geometry, Tuning.for_architecture(gpu.architecture), nvshmem)
        self.planner = exchange.Planner(builds, rank, self.address, pinned.ptr, config.timeout, sms)

    @property
    def is_closed(self) -> bool:
        return not self.memory

    @property
    def has_lost_peer(self) -> bool:
        return bool(self.status.any_lost)

    def require_open(self) -> None:
        if self.is_closed:
            raise Error("this buffer is closed")

    def require_peers(self) -> None:
        if error := self._lost_peer_error():
            raise error

    def claim(self, work: Submission) -> None:
        """Keeps other threads out until `work` ends."""
        # Threads that took turns here would do so in another order on each rank.
        if not self._lock.acquire(False):
            with self._pause_lock:
                if not self._lock.acquire(False):
                    raise Error(
                        "another thread is in a call on this buffer: threads must take turns, in "
                        "the same order on every rank, or have a buffer and a stream each"
                    )
        work.locks.append(self._lock)
        if not self.memory:
            self.require_open()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside it no call is being made, and other threads' calls wait and are not refused."""
        with self._pause_lock, self._lock:
            yield

    def enter(self, work: Submission, resumes: Start | None = None) -> Turn:
        """Makes `work` this buffer's next call, or the rest of the one that it `resumes`."""
        self.claim(work)
        if resumes is None and self.status.any_lost:
            self.require_peers()
        if work.capture is None:
            turn = self.turn
            started = turn.started and seen(turn.started)
        else:
            turn = work.capture.turns.setdefault(self, Turn(resumes, resumes))
            started = turn.started
        if started is not resumes:
            raise Error(_out_of_turn(started, resumes))
        work.turns.append(turn)
        if self.awaits_host:
            work.awaits_host = True
        return turn

    def load_counterparts(self) -> None:
        """For a rank whose kernels wait for calls that this process has yet to make. A later load
        would wait for such a kernel, and so keep the host from those calls."""
        with RelaxedCapture():
            while self.planner.counterparts:
                self.gpu.load(self.planner.counterparts.pop())

    def take_error(self) -> Error | None:
        """What the kernels have recorded. The GPU must be idle."""
        skipped = status.take_input_error(self.status, self.rank, self.geometry)
        return self._lost_peer_error() or skipped

    def _lost_peer_error(self) -> Error | None:
        error = status.lost_peer_error(self.status, self.rank, self.geometry, self.config.timeout)
        self._is_loss_reported |= error is not None
        return error

    def read_state(self) -> Any:
        """The GPU must be idle for this and the next five."""
        state = host_structs(self.geometry)[0]()
        self.gpu.copy(ctypes.addressof(state), self.address, ctypes.sizeof(state))
        return state

    def write(self, start: bytes) -> None:
        """Over the start of the buffer."""
        data = np.frombuffer(start, np.uint8)
        self.gpu.copy(self.address, data.ctypes.data, data.nbytes)

    def mark_lost(self, peer: int) -> None:
        """Only that entry is written, since another framework may replay a graph at any time."""
        loss, first = ctypes.c_int32(Loss.NAMED), host_structs(self.geometry)[0].lost.offset
        self.gpu.copy(self.address + first + 4 * peer, ctypes.addressof(loss), 4)

    def pair_with(self, twin: Endpoint) -> None:
        """From now on each loses the peers that the other does, and streams order them as one."""
        at = host_structs(self.geometry)[0].twin.offset
        for one, other in (self, twin), (twin, self):
            address = ctypes.c_uint64(other.address)
            self.gpu.copy(one.address + at, ctypes.addressof(address), 8)
        self.memory = twin.memory = self.memory + twin.memory
        twin.identity = self.identity

    def restart(self, call: int) -> None:
        self.write(restarted_state(self._initial, self.read_state(), call))
        offsets = self.geometry.buffer_offsets
        self.gpu.fill_with_zeros(
            self.address + offsets["links"], offsets["outboxes"] - offsets["links"]
        )
        status.forget_losses(self.status)
        self.turn.started, self._is_loss_reported = None, False

    def traffic(self) -> Traffic:
        return Traffic.counted_in(self.read_state())

    def cancel_waits(self) -> None:
        """Every wait for a peer, now or later, ends within milliseconds."""
        self.status.cancelled = 1

    def warn_of_unchecked_error(self) -> None:
        """Unless the caller has been told, or has an exception of its own to deal with."""
        if not (self._is_loss_reported or self.status.cancelled) and (error := self.take_error()):
            message = f"no check() has raised this buffer's {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def close(self) -> None:
        """Enqueued work and graphs hold the memory for as long as they need it."""
        if self.memory:
            self.memory, self.scratch = (), None
            if self.closed_ones is not None:
                self.closed_ones.append(self)
                self.closed_ones = None
            self.warn_of_unchecked_error()

    def __del__(self) -> None:
        # Late in Python's exit, this module's names are None.
        if hasattr(self, "planner") and status is not None:
            self.close()


def cancelling(endpoints: Sequence[Endpoint]) -> Cancelling:
    """For a wait for the GPU, so that an interrupt also ends the waits that kernels are in."""

    @contextlib.contextmanager
    def for_a_moment() -> Iterator[None]:
        waiting = [endpoint for endpoint in endpoints if not endpoint.status.cancelled]
        lost = [status.lost_ranks(endpoint.status) for endpoint in waiting]
        try:
            for endpoint in waiting:
                endpoint.cancel_waits()
            yield
        finally:
            for endpoint, earlier in zip(waiting, lost, strict=True):
                endpoint.status.cancelled = 0
                # With masks, later calls would quietly go without a peer that did nothing wrong.
                if status.lost_ranks(endpoint.status) != earlier:
                    endpoint.turn.started = WHOLE

    return for_a_moment


def _out_of_turn(started: Start | None, resumes: Start | None) -> str:
    if started is WHOLE:
        return "a call on this buffer was interrupted halfway: all ranks must reset() it"
    if resumes is not None:
        return (
            "this wait() does not directly follow its own start: that was ended by a reset(), or "
            "is in a graph that has to be replayed first"
        )
    return (
        "this buffer has a started call that was not waited for: call its wait() first, give each "
        "overlapped micro-batch a buffer of its own, or reset() the buffer"
    )
