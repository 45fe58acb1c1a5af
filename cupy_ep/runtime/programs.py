"""A plan made ready to run on one GPU, and the cache that keeps it for later calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import chain, compress
from operator import add, le, or_
from threading import get_ident
from typing import Any

from ..plan.plans import START, Plan
from ..plan.sizes import VECTOR_BYTES
from .arrays import describe
from .devices import Gpu, Launcher
from .footprints import Footprint
from .readings import CUPY, Allocation, Kind
from .streams import RelaxedCapture

# An array that a call uses is held until the GPU is done with it, in case its memory belongs to
# another stream. A larger one is held only if it may: that is, unless the call runs on its
# framework's current stream.
ALWAYS_HELD_BYTES = 64 << 20

SEND, RECEIVE, BOTH = range(3)

_MOST_PROGRAMS, _MOST_BINDINGS = 4096, 64


@dataclass(slots=True)
class Binding:
    """All that follows from a call's addresses, which tend to recur as allocators reuse memory.

    Attributes:
        allocations: The sizes of the memory behind the arrays, by address.
        to_copy: The places of the inputs that the kernels cannot read where they lie.
        loose: The place and the framework of each array that is new or above ALWAYS_HELD_BYTES.
    """

    footprint: Footprint
    allocations: dict[int, int]
    to_copy: Sequence[int]
    loose: Sequence[tuple[int, int]]


class Program:
    """Arrays are known by their place in `names`, of which a call need not use all.

    Attributes:
        new: The place and the spec of each array that a call has to allocate.
        new_names, storages: Their names, and the contiguous arrays that hold them.
    """

    def __init__(
        self, gpu: Gpu, plan: Plan, names: Sequence[str], kinds: Sequence[Kind | None]
    ) -> None:
        self.plan, self.names, self._gpu = plan, names, gpu
        self._operands = operands = {names.index(name): one for name, one in plan.operands.items()}
        self.new = [(index, one.new) for index, one in operands.items() if one.new]
        self._new_places = [index for index, _ in self.new]
        self.new_names = [names[index] for index, _ in self.new]
        self.storages = [spec.storage for _, spec in self.new]
        self._latest_new: tuple[tuple[Kind, ...], tuple[int, ...]] = (), ()
        self._extents = [(i, *one.array.extent, one.is_written) for i, one in operands.items()]
        self._nbytes = [i in operands and operands[i].array.nbytes for i in range(len(names))]
        self._has_gaps = any(one.array.strides and not one.is_written for one in operands.values())
        self._large = [
            (index, kind[0])
            for index, kind in enumerate(kinds)
            if kind and self._nbytes[index] > ALWAYS_HELD_BYTES
        ]
        self._follows = self._leads = 0
        for name, kind in zip(names, kinds, strict=True):
            # CuPy's stream would otherwise put every call of a program that works on other streams
            # in one queue, merely because results are CuPy arrays.
            is_handle, is_field, framework = (
                name.endswith("handle"),
                "." in name,
                kind[0] if kind else 0,
            )
            self._follows |= framework & ~CUPY if is_handle else framework
            self._leads |= framework & ~CUPY if is_handle or is_field else framework
        self._bindings: dict[Hashable, Binding] = {}

    @cached_property
    def phases(self) -> list[list[Launcher]]:
        """Loading can wait for running kernels, so all is loaded before a call's first launch."""
        names, phases = (*self.names, START.name), (*self.plan.sends, *self.plan.receives)
        with RelaxedCapture():
            return [[self._gpu.launcher(launch, names) for launch in phase] for phase in phases]

    @cached_property
    def parts(self) -> tuple[list[Launcher], ...]:
        """The launches of SEND, RECEIVE and BOTH."""
        sends = len(self.plan.sends)
        return tuple(
            [*chain(*one)] for one in (self.phases[:sends], self.phases[sends:], self.phases)
        )

    def frameworks_of_new(self, kinds: tuple[Kind, ...]) -> tuple[int, ...]:
        """Checks the arrays that a caller's allocator has made for `storages`."""
        if kinds == self._latest_new[0]:
            return self._latest_new[1]
        for name, storage, kind in zip(self.new_names, self.storages, kinds, strict=True):
            found = kind and describe(name, kind, self._gpu.index)
            if found != self.plan.operands[name].array:
                raise ValueError(
                    f"allocator must return a contiguous {storage.dtype}{list(storage.shape)} for "
                    f"{name}, got {found}"
                )
        self._latest_new = kinds, tuple(kind[0] for kind in kinds)
        return self._latest_new[1]

    def bind(
        self,
        buffers: tuple[int, ...],
        addresses: tuple[int, ...],
        allocations: tuple[Allocation | None, ...],
        new_frameworks: tuple[int, ...],
    ) -> Binding:
        """`new_frameworks` has one for each of `new`: 0 for those that cupy_ep has allocated."""
        key = addresses, allocations, new_frameworks
        if (binding := self._bindings.get(key)) is None:
            to_copy, met = self._check_addresses(addresses), reduce(or_, new_frameworks, 0)
            footprint = Footprint(buffers, self._follows | met, self._leads | met)
            footprint.uses.append((self._extents, addresses))
            loose = [*self._large, *zip(self._new_places, new_frameworks, strict=True)]
            if len(self._bindings) == _MOST_BINDINGS:
                self._bindings.clear()
            binding = Binding(footprint, dict(filter(None, allocations)), to_copy, loose)
            self._bindings[key] = binding
        return binding

    def _check_addresses(self, addresses: Sequence[int]) -> Sequence[int]:
        """Returns the places of the inputs that have to be copied."""
        if not self._has_gaps and reduce(or_, addresses) % VECTOR_BYTES == 0:
            starts = [*compress(addresses, self._nbytes)]
            ends = sorted(map(add, starts, filter(None, self._nbytes)))
            starts.sort()
            # No array starts at null, or before the one below it has ended.
            if all(map(le, (1, *ends), starts)):
                return ()
        return self._examine(addresses)

    def _examine(self, addresses: Sequence[int]) -> list[int]:
        """Array by array, if any is null, overlaps another or is out of line."""
        to_copy, ranges = [], []
        for index, operand in self._operands.items():
            name, address, array = self.names[index], addresses[index], operand.array
            if not array.nbytes:
                continue
            if not address:
                raise ValueError(f"{name} must have memory, got an array whose storage was freed")
            if operand.is_written and address % operand.alignment:
                raise ValueError(
                    f"{name} must be contiguous and aligned to {operand.alignment} bytes, "
                    f"got address {address:#x}"
                )
            if not operand.is_written and (array.strides or address % operand.alignment):
                to_copy.append(index)
            else:
                ranges.append((name, address, address + array.extent[1], operand.is_written))

        for name, start, end, is_written in ranges:
            for other, other_start, other_end, is_output in ranges if is_written else ():
                # A dispatch may refill the very handle that it repeats.
                is_refill = (name, other, start) == ("out.handle", "handle", other_start)
                if (
                    max(start, other_start) < min(end, other_end)
                    and other != name
                    and not is_refill
                ):
                    kind = "another output" if is_output else "an input"
                    raise ValueError(f"{name} must not overlap {kind}, got memory of {other}")
        return to_copy


def program_for(
    gpu: Gpu,
    make_plan: Callable[..., Plan],
    names: tuple[str, ...],
    kinds: tuple[Kind | None, ...],
    facts: tuple[Any, ...],
) -> Program:
    """For `make_plan(arrays, *facts)`, which is not asked again for the same kinds and facts."""
    try:
        # A thread has its own, since a launch's parameters are rewritten in place.
        return _cached_program(gpu, make_plan, names, kinds, facts, get_ident())
    except TypeError:
        if _is_hashable(facts):
            raise
    # The plan has the better words for an argument that cannot even be a key.
    return _cached_program.__wrapped__(gpu, make_plan, names, kinds, facts, 0)


def _is_hashable(facts: Hashable) -> bool:
    try:
        hash(facts)
    except TypeError:
        return False
    return True


@lru_cache(maxsize=_MOST_PROGRAMS)
def _cached_program(
    gpu: Gpu,
    make_plan: Callable[..., Plan],
    names: tuple[str, ...],
    kinds: tuple[Kind | None, ...],
    facts: tuple[Any, ...],
    thread: int,
) -> Program:
    pairs = zip(names, kinds, strict=True)
    given = {name: describe(name, kind, gpu.index) for name, kind in pairs if kind}
    return Program(gpu, make_plan(given, *facts), names, kinds)
