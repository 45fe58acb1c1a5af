"""The host's side of one rank's buffer."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from ..config import Config
from ..errors import Error
from ..plan import exchange, status
from ..plan.kernels import Launch
from ..plan.sizes import Geometry, control_offsets
from ..plan.state import host_structs, initial_bytes, restarted_bytes
from ..plan.traffic import Traffic
from ..plan.tuning import Tuning, sm_budget
from ..results import Handle
from ..runtime.devices import Gpu
from ..runtime.libraries import cupy
from ..runtime.streams import NOT_CAPTURING, CallOrder
from ..runtime.submission import Submission

# While `capture` is active: the endpoints that the graph uses.
captured_endpoints: ContextVar[set[Endpoint] | None] = ContextVar("endpoints", default=None)


class Call(Protocol):
    """A prepared dispatch or combine."""

    steps: exchange.Steps
    scratch: Any  # Memory that its launches need, and that nobody else holds.
    result: Any  # Complete once `receive` has been asked for.

    def receive(self, work: Submission) -> Launch: ...


class Endpoint:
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
    ) -> None:
        """`buffers` has each rank's address as mapped here, and `memory` keeps them valid.

        `sharers` is the number of ranks whose kernels run on this GPU at the same time. With
        `nvshmem`, far ranks need not be mapped.
        """
        self.config = config
        self.gpu = gpu
        self.rank = rank
        self.geometry = Geometry.of(config, len(buffers))
        self.identity = object()  # For handles, which must not keep the memory alive.
        self.number = 0  # Among its group's buffers.
        self.direct_results = 0  # Made so far.
        self.order = CallOrder()
        # The capture, if any, of a send whose receive is not enqueued yet.
        self.unreceived: int | None = None

        status_type = host_structs(self.geometry)[1]
        pinned = cupy.cuda.alloc_pinned_memory(ctypes.sizeof(status_type))
        ctypes.memset(pinned.ptr, 0, ctypes.sizeof(status_type))
        self.status = status_type.from_address(pinned.ptr)
        self._status_memory = pinned
        self.memory: tuple[Any, ...] = memory, pinned

        self.address = buffers[rank]
        self._initial = initial_bytes(self.geometry, rank, buffers, nvshmem)
        # Only the state: in memory that was zeroed beforehand, a peer's flag may be there already.
        self.write(self._initial[: control_offsets(len(buffers))["flags"] if is_zeroed else None])
        sms = sm_budget(gpu.sms, sharers, config.num_sms)
        tuning = Tuning.for_architecture(gpu.architecture)
        self.planner = exchange.Planner(
            self.geometry, rank, buffers[rank], pinned.ptr, config.timeout, sms, tuning, nvshmem
        )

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

    def require_ready(self, *, replaying: bool = False) -> None:
        """Raises unless a new call, or a replay, may start."""
        if self.memory and not self.status.any_lost and self.unreceived is None:
            return
        self.require_open()
        self.require_peers()
        # A send that was only captured has not run, so it is in no replay's way.
        if self.unreceived is not None and (self.unreceived == NOT_CAPTURING or not replaying):
            raise Error(
                "this buffer has a started call that was not waited for: call its wait() first, "
                "or give each overlapped micro-batch a buffer of its own"
            )

    def enter(self, work: Submission) -> None:
        """Puts `work` after this buffer's earlier calls."""
        work.join(self.order, self.memory)
        if work.is_captured and (endpoints := captured_endpoints.get()) is not None:
            endpoints.add(self)

    def check_handle(self, name: str, handle: Any, *, filled: bool) -> Handle:
        if not isinstance(handle, Handle):
            raise TypeError(f"{name} must be a dispatch's handle, got {type(handle).__name__}")
        if handle._owner is not self.identity:
            raise ValueError(f"{name} must come from this buffer, got one from another")
        if filled and handle._num_tokens is None:
            raise ValueError(f"{name} must come from a dispatch, got one that is still empty")
        return handle

    def take_error(self) -> Error | None:
        """What the kernels have recorded. The GPU must be idle."""
        skipped = status.take_input_error(self.status, self.rank, self.geometry)
        return self._lost_peer_error() or skipped

    def _lost_peer_error(self) -> Error | None:
        return status.lost_peer_error(self.status, self.rank, self.geometry, self.config.timeout)

    def read_state(self) -> Any:
        """The GPU must be idle for this and the next three."""
        state, runtime = host_structs(self.geometry)[0](), cupy.cuda.runtime
        where = ctypes.addressof(state), self.address
        with self.gpu.current():
            runtime.memcpy(*where, ctypes.sizeof(state), runtime.memcpyDeviceToHost)
        return state

    def write(self, start: bytes) -> None:
        """Over the start of the buffer."""
        data, runtime = np.frombuffer(start, np.uint8), cupy.cuda.runtime
        where = self.address, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice
        # On a stream that is never captured, so that this also works during a capture.
        with self.gpu.current():
            runtime.memcpyAsync(*where, self.gpu.idle_stream.ptr)
            self.gpu.idle_stream.synchronize()

    def restart(self, call: int) -> None:
        self.write(restarted_bytes(self._initial, self.read_state(), call))
        status.forget_losses(self.status)

    def traffic(self) -> Traffic:
        return Traffic.counted_in(self.read_state())

    def cancel_waits(self) -> None:
        """Every wait for a peer, now or later, ends within milliseconds."""
        self.status.cancelled = 1

    def close(self) -> None:
        """Enqueued work and graphs hold the memory for as long as they need it."""
        self.memory = ()
