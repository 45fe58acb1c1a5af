"""Moves experts' weights between the slots of a buffer's ranks."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from .buffer import Buffer
from .errors import Error
from .experts import Experts
from .plan.sizes import ceil_div
from .runtime.libraries import cupy
from .slots import Stack, arrays_of


class Move:
    """One rank's part in a change of placement. Until `commit`, no weight is changed.

    An expert travels as a parcel: all its arrays, one after another, in rows of the buffer.
    """

    def __init__(self, buffer: Buffer, weights: Experts, old: Any, new: Any) -> None:
        self._buffer, self._gpu, self._old, self._new = buffer, buffer._endpoint.gpu, old, new
        self._stacks = []
        for name, array in arrays_of(weights).items():
            if type(array).__module__.startswith("jax"):
                raise TypeError(f"experts.{name} must be writable for a rebalance, got a JAX array")
            self._stacks.append(Stack.to_copy(self._gpu, f"experts.{name}", array))
        has_all = self._stacks[0].form.shape[0] == len(old)
        self.held = range(len(old)) if has_all else buffer.local_experts
        self.sizes = [stack.expert_bytes for stack in self._stacks]
        self._rows = ceil_div(sum(self.sizes), buffer._endpoint.geometry.row_bytes)
        self._changed = [slot for slot in self.held if old[slot] != new[slot]]
        self._parcels = {new[slot]: self._new_parcel() for slot in self._changed}
        for expert in self._parcels.keys() & {*old[self.held]}:
            self._pack(self._parcels[expert], expert)

    def prepare(self, held_by_rank: Sequence[range]) -> None:
        """All that can fail on one rank alone, while no peer's kernel waits for it."""
        buffer, errands = self._buffer, self._errands(held_by_rank)
        # In a step, each rank sends at most one expert.
        self._steps = [*zip_longest(*errands)]
        most = max(map(len, map(self._incoming, self._steps)), default=0)
        rows = min(self._rows, buffer.config.max_tokens)
        self._outgoing = self._new_parcel()
        self._ids = cupy.empty((rows, buffer.config.top_k), "int32")
        self._got = buffer.empty_dispatched(layout="rank", capacity=most * rows)
        self._require_health()

    def exchange(self) -> None:
        """Collective."""
        endpoint = self._buffer._endpoint
        for step in self._steps:
            if errand := step[endpoint.rank]:
                expert, to = errand
                ids = np.full(self._ids.shape, -1, np.int32)
                ids[:, 0] = endpoint.geometry.local_experts(to).start
                self._gpu.copy(self._ids.data.ptr, ids.ctypes.data, ids.nbytes)
                self._pack(self._outgoing, expert)
            self._send(self._outgoing if errand else self._outgoing[:0], self._incoming(step))

    def commit(self) -> None:
        for slot in self._changed:
            for place, packed, nbytes in self._parts(self._parcels[self._new[slot]], slot):
                self._gpu.copy(place, packed, nbytes)

    def _errands(self, held_by_rank: Sequence[range]) -> list[list[tuple[int, int]]]:
        """For each rank, the experts that it sends and the ranks that they go to."""
        has = [{*self._old[held].tolist()} for held in held_by_rank]
        errands: list[list[tuple[int, int]]] = [[] for _ in has]
        for to, held in enumerate(held_by_rank):
            for expert in sorted({*self._new[held].tolist()} - has[to]):
                holders = (own for own, its in zip(errands, has, strict=True) if expert in its)
                min(holders, key=len).append((expert, to))
        return errands

    def _incoming(self, step: Sequence[tuple[int, int] | None]) -> list[Any]:
        """The parcels, which arrive in the order of their senders."""
        rank = self._buffer._endpoint.rank
        return [self._parcels[expert] for expert, to in filter(None, step) if to == rank]

    def _send(self, outgoing: Any, incoming: Sequence[Any]) -> None:
        most = len(self._ids)
        for first in range(0, self._rows, most):
            rows, x = min(most, self._rows - first), outgoing[first : first + most]
            self._buffer.dispatch(x, self._ids[: len(x)], out=self._got)
            self._require_health()
            for index, parcel in enumerate(incoming):
                part = self._got.x[index * rows : (index + 1) * rows]
                self._gpu.copy(parcel[first:].data.ptr, part.data.ptr, part.nbytes)

    def _require_health(self) -> None:
        self._buffer.check()
        if masked := self._buffer.masked_ranks:
            raise Error(f"a rebalance needs every rank, but {masked} are masked")

    def _new_parcel(self) -> Any:
        return cupy.empty((self._rows, self._buffer.config.hidden), self._buffer.config.dtype)

    def _pack(self, parcel: Any, expert: int) -> None:
        slot = next(slot for slot in self.held if self._old[slot] == expert)
        for place, packed, nbytes in self._parts(parcel, slot):
            self._gpu.copy(packed, place, nbytes)

    def _parts(self, parcel: Any, slot: int) -> list[tuple[int, int, int]]:
        """For each array: the slot's address in it, that in the parcel, and the bytes."""
        starts = parcel.data.ptr + np.cumsum([0, *self.sizes])
        places = [stack.at(slot - self.held.start) for stack in self._stacks]
        return [*zip(places, starts.tolist(), self.sizes, strict=False)]
