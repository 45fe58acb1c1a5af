"""The start of a buffer, as the host writes it: see endpoint.cuh."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from . import constants
from .sizes import Geometry, control_offsets
from .tuning import Tuning


@cache
def host_structs(geometry: Geometry) -> tuple[Any, Any]:
    """The ctypes twins of State and Status."""
    kernel = constants.plain_kernel("combine_offer", geometry, Tuning())
    return kernel.struct("State"), kernel.struct("Status")


def restarted_bytes(initial: bytes, state: Any, call: int) -> bytes:
    """For a reset: a new buffer's state and flags, with the counters of `state`."""
    fresh = type(state).from_buffer_copy(initial)
    fresh.call, fresh.resets, fresh.traffic = call, state.resets + 1, state.traffic
    return bytes(fresh).ljust(control_offsets(len(state.buffer_of))["waits"], b"\0")


def initial_bytes(geometry: Geometry, rank: int, buffers: Sequence[int], nvshmem: bool) -> bytes:
    """The start of a new buffer, up to its inbox. `buffers` has each rank's, as mapped here."""
    if nvshmem:
        # A put names its target by the address of the same place in this rank's own buffer.
        near = geometry.nodes.neighbours(rank)
        buffers = [buffers[peer if peer in near else rank] for peer in range(len(buffers))]
    state = host_structs(geometry)[0](buffer_of=tuple(buffers), held_up_in=2**32 - 1)
    return bytes(state).ljust(geometry.buffer_offsets["inbox"], b"\0")
