"""A plan made ready to run on one GPU, and the cache that keeps it for later calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache, reduce
from operator import or_
from threading import get_ident
from typing import Any

from ..plan.plans import START, Plan
from ..plan.sizes import VECTOR_BYTES
from .arrays import CUPY, Kind, describe
from .devices import Gpu, Launcher
from .streams import RelaxedCapture

# An array that a call uses is held until the GPU is done with it, in case its memory belongs to
# another stream. A larger one is held only if it may: that is, unless the call runs on its
# framework's current stream.
ALWAYS_HELD_BYTES = 64 << 20

_MOST_PROGRAMS = 4096


class Program:
    """Arrays are known by their place in `names`, of which a call need not use all.

    Attributes:
        new: The place and the spec of each array that a call has to allocate.
        large: The place and the framework of each array above ALWAYS_HELD_BYTES.
        follows, leads: The frameworks whose earlier work a call follows, and those whose later
            work follows the call.
    """

    def __init__(
        self, gpu: Gpu, plan: Plan, names: Sequence[str], kinds: Sequence[Kind | None]
    ) -> None:
        self.plan, self.names, self._gpu = plan, names, gpu
        self._operands = operands = {names.index(name): one for name, one in plan.operands.items()}
        self.new = [(index, one.new) for index, one in operands.items() if one.new]
        self.extents = [(i, *one.array.extent, one.is_written) for i, one in operands.items()]
        self._sizes = [(index, end) for index, _, end, _ in self.extents if end]
        self._has_gaps = any(one.array.strides and not one.is_written for one in operands.values())

        frameworks = {index: kind[0] for index, kind in enumerate(kinds) if kind}
        self.large = [
            (index, frameworks[index])
            for index, one in operands.items()
            if one.array.nbytes > ALWAYS_HELD_BYTES and not one.new
        ]
        self.follows = self.leads = 0
        for index, framework in frameworks.items():
            # CuPy's stream would otherwise put every call of a program that works on other streams
            # in one queue, merely because results are CuPy arrays.
            is_handle, is_field = names[index].endswith("handle"), "." in names[index]
            self.follows |= framework & ~CUPY if is_handle else framework
            self.leads |= framework & ~CUPY if is_handle or is_field else framework

    @cached_property
    def phases(self) -> list[list[Launcher]]:
        """Loading can wait for running kernels, so all is loaded before a call's first launch."""
        names, phases = (*self.names, START.name), (*self.plan.sends, *self.plan.receives)
        with RelaxedCapture():
            return [[self._gpu.launcher(launch, names) for launch in phase] for phase in phases]

    def check_addresses(self, addresses: list[int]) -> Sequence[int]:
        """Returns the places of the inputs that the kernels cannot read where they lie."""
        if not self._has_gaps and reduce(or_, addresses) % VECTOR_BYTES == 0:
            end = 1
            for start, size in sorted([(addresses[i], size) for i, size in self._sizes]):
                if start < end:
                    break
                end = start + size
            else:
                return ()
        return self._examine(addresses)

    def _examine(self, addresses: list[int]) -> list[int]:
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
