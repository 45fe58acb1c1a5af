"""A layer's experts as they lie in a buffer's slots, and how they move to others."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .buffer import Buffer
from .errors import Error
from .experts import Experts
from .plan.experts import EXPERT_ARRAYS
from .plan.formats import ArraySpec
from .plan.replicas import table_of
from .plan.sizes import ceil_div
from .runtime.arrays import describe, new_array
from .runtime.devices import Gpu
from .runtime.libraries import cupy
from .runtime.submission import Submission

# Layers that share their weights have to share their Slots too: by the experts and the slots.
_of_weights: weakref.WeakKeyDictionary[Experts, dict[tuple[int, int], Slots]]
_of_weights = weakref.WeakKeyDictionary()


class Slots:
    """Its arrays keep their addresses, so that graphs follow a change.

    Attributes:
        experts: The expert in each slot.
        table: The same for the kernels.
        load: int64 for each expert: the tokens of this process that have chosen it.
    """

    def __init__(self, gpu: Gpu, experts: Any) -> None:
        self._gpu, self.experts = gpu, experts
        self.table = gpu.uploaded(table_of(experts))
        self.load = gpu.uploaded(np.zeros(experts.max() + 1, np.int64))

    @staticmethod
    def of(weights: Experts, num_experts: int, num_slots: int) -> Slots | None:
        return _of_weights.get(weights, {}).get((num_experts, num_slots))

    def describe(self, weights: Experts) -> Slots:
        """From now on, it tells how these weights lie."""
        _of_weights.setdefault(weights, {})[len(self.load), len(self.experts)] = self
        return self

    def change_to(self, experts: Any) -> None:
        self.experts, table = experts, table_of(experts)
        self._gpu.copy(self.table.data.ptr, table.ctypes.data, table.nbytes)

    def take_load(self, clear: bool) -> Any:
        load = np.empty(len(self.load), np.int64)
        self._gpu.copy(load.ctypes.data, self.load.data.ptr, load.nbytes)
        if clear:
            self._gpu.fill_with_zeros(self.load.data.ptr, load.nbytes)
        return load


class _Stack(NamedTuple):
    """One of the arrays of an Experts, as memory."""

    address: int
    spec: ArraySpec
    expert_bytes: int

    @classmethod
    def of(cls, gpu: Gpu, name: str, array: Any) -> _Stack:
        with Submission(gpu, "cupy_ep.slots", None) as work:
            ((kind, address, *_),), _ = work.read((name,), [array])
        if (found := describe(name, kind, gpu.index)).strides:
            raise ValueError(f"{name} must be contiguous for its experts to move between slots")
        expert_bytes = math.prod(found.shape[1:]) * found.item_bytes
        return cls(address, ArraySpec(found.shape, found.dtype), expert_bytes)

    def at(self, index: int) -> int:
        return self.address + int(index) * self.expert_bytes


def gathered(gpu: Gpu, weights: Experts, num_experts: int, wanted: Sequence[int]) -> Experts:
    """Copies of the `wanted` of all experts. An array of another length is left for the checks."""

    def gather(name: str, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array[wanted]
        source = _Stack.of(gpu, f"experts.{name}", array)
        new = new_array(source.spec._replace(shape=(len(wanted), *source.spec.shape[1:])))
        target = _Stack.of(gpu, name, new)
        for index, expert in enumerate(wanted):
            gpu.copy(target.at(index), source.at(expert), source.expert_bytes)
        return new

    arrays = {name: getattr(weights, name) for name in EXPERT_ARRAYS}
    whole = [k for k, one in arrays.items() if getattr(one, "shape", ())[:1] == (num_experts,)]
    return dataclasses.replace(weights, **{name: gather(name, arrays[name]) for name in whole})


class Move:
    """One rank's part in a change of placement. Until `commit`, no weight is changed.

    An expert travels as a parcel: all its arrays, one after another, in rows of the buffer.
    """

    def __init__(self, buffer: Buffer, weights: Experts, old: Any, new: Any) -> None:
        self._buffer, self._gpu, self._old, self._new = buffer, buffer._endpoint.gpu, old, new
        self._stacks = []
        for name in EXPERT_ARRAYS:
            if (array := getattr(weights, name)) is None:
                continue
            if type(array).__module__.startswith("jax"):
                raise TypeError(f"experts.{name} must be writable for a rebalance, got a JAX array")
            self._stacks.append(_Stack.of(self._gpu, f"experts.{name}", array))
        has_all = self._stacks[0].spec.shape[0] == len(old)
        self.held = range(len(old)) if has_all else buffer.local_experts
        self.sizes = [stack.expert_bytes for stack in self._stacks]
        self._rows = ceil_div(sum(self.sizes), buffer._endpoint.geometry.row_bytes)
        self._changed = [slot for slot in self.held if old[slot] != new[slot]]
        self._parcels = {new[slot]: self._new_parcel() for slot in self._changed}
        for expert in self._parcels.keys() & {*old[self.held]}:
            self._pack(self._parcels[expert], expert)

    def exchange(self, held_by_rank: Sequence[range]) -> None:
        """Collective. In each step a rank sends at most one expert."""
        buffer, geometry = self._buffer, self._buffer._endpoint.geometry
        rank, errands = buffer._endpoint.rank, self._errands(held_by_rank)
        outgoing = self._new_parcel()
        for step in range(max(map(len, errands))):
            under_way = [own[step] for own in errands if step < len(own)]
            incoming = [self._parcels[expert] for expert, to in under_way if to == rank]
            is_sending = step < len(errands[rank])
            ids = np.full((is_sending * geometry.max_tokens, geometry.top_k), -1, np.int32)
            if is_sending:
                expert, to = errands[rank][step]
                ids[:, 0] = geometry.local_experts(to).start
                self._pack(outgoing, expert)
            self._send(outgoing[: is_sending * self._rows], self._gpu.uploaded(ids), incoming)
        if buffer.masked_ranks:
            raise Error(f"a rebalance needs every rank, but {buffer.masked_ranks} are masked")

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

    def _send(self, outgoing: Any, ids: Any, incoming: Sequence[Any]) -> None:
        """Parcels arrive in the order of their senders."""
        buffer, most = self._buffer, self._buffer.config.max_tokens
        for first in range(0, self._rows, most):
            rows, x = min(most, self._rows - first), outgoing[first : first + most]
            got = buffer.dispatch(x, ids[: len(x)], layout="rank", capacity=len(incoming) * rows)
            buffer.check()
            for index, parcel in enumerate(incoming):
                part = got.x[index * rows : (index + 1) * rows]
                self._gpu.copy(parcel[first:].data.ptr, part.data.ptr, part.nbytes)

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
