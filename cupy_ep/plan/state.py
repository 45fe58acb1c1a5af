"""The start of a buffer, as the host writes it: see state.cuh."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from .kernels import read_sources
from .sizes import Geometry
from .structs import read_struct


@cache
def host_structs(geometry: Geometry) -> tuple[Any, Any]:
    """The ctypes twins of State and Status."""
    source, lengths = read_sources()["protocol/state.cuh"], {"kRanks": geometry.num_ranks}
    return read_struct("State", source, lengths), read_struct("Status", source, lengths)


def restarted_state(initial: bytes, state: Any, call: int) -> bytes:
    """For a reset, which also zeroes the links: a new buffer's, with the counters of `state`."""
    fresh = type(state).from_buffer_copy(initial)
    fresh.call, fresh.resets, fresh.traffic = call, state.resets + 1, state.traffic
    return bytes(fresh)


def initial_state(geometry: Geometry, rank: int, buffers: Sequence[int], nvshmem: bool) -> bytes:
    """All else in a new buffer is zero. `buffers` has each rank's, as mapped here."""
    if nvshmem:
        # A put names its target by the address of the same place in this rank's own buffer.
        near = geometry.nodes.neighbours(rank)
        buffers = [buffers[peer if peer in near else rank] for peer in range(len(buffers))]
    return bytes(host_structs(geometry)[0](buffer_of=tuple(buffers)))
