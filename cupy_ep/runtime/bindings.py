"""A program with the addresses of a call's arrays, and the caches that keep both for later calls.

Addresses tend to recur, since allocators reuse memory. No cache keeps an array alive.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import chain, compress
from threading import get_ident
from typing import Any

from ..plan.plans import Plan
from .arrays import describe
from .devices import BoundLaunch, Gpu
from .footprints import Footprint
from .programs import Program
from .readings import Kind, Reading

# An array that a call uses is held until the GPU is done with it, in case its memory belongs to
# another stream. One in a larger allocation is held only if it may: that is, unless the call runs
# on its framework's current stream.
ALWAYS_HELD_BYTES = 64 << 20

SEND, RECEIVE, BOTH = range(3)
# In place of the kind of an array that cupy_ep has just allocated, on the call's own stream.
OWN: Any = (0,)

_MOST_PROGRAMS, _MOST_GIVEN, _MOST_NEW = 4096, 1024, 16


class Binding:
    """All that follows from one reading of each array.

    Attributes:
        to_copy: The places of the inputs that the kernels cannot read where they lie.
        launches: For these addresses.
    """

    def __init__(self, program: Program, buffers: Sequence[int], readings: list[Reading]) -> None:
        kinds, self.addresses, self._allocations = zip(*readings, strict=True)
        self.footprint = footprint = Footprint(buffers, program.follows, program.leads)
        footprint.uses.append((program.extents, self.addresses))
        self._loose = {}  # The framework of each array that need not always be held, by its place.
        for index, _ in program.new:
            if kinds[index] is not OWN:
                program.check_new(program.names[index], kinds[index])
            self._loose[index] = framework = kinds[index][0]
            footprint.follows |= framework
            footprint.leads |= framework
        for index, allocation in enumerate(self._allocations):
            if allocation and allocation[1] > ALWAYS_HELD_BYTES:
                self._loose[index] = kinds[index][0]
        self.to_copy = program.check_addresses(self.addresses)
        self.launches = Launches(program, self.addresses)
        self._held: dict[int | None, tuple[list[bool], dict[int, int]]] = {}

    def held(self, elsewhere: int | None) -> tuple[list[bool], dict[int, int]]:
        """Which arrays to hold, and the sizes of their allocations by address.

        A framework's pool reuses memory only for later work on its own stream. `elsewhere` has
        the frameworks for which that is not the call's, and is None if that cannot be relied on.
        """
        if (held := self._held.get(elsewhere)) is None:
            chosen = [True] * len(self.addresses)
            for index, framework in self._loose.items():
                chosen[index] = elsewhere is None or bool(framework & elsewhere)
            sizes = dict(filter(None, compress(self._allocations, chosen)))
            held = self._held[elsewhere] = chosen, sizes
        return held


class Launches:
    """A program's launches with their addresses filled in.

    Attributes:
        parts: Those of SEND, RECEIVE and BOTH.
    """

    def __init__(self, program: Program, addresses: Sequence[int]) -> None:
        self.phases = phases = [[bind(addresses) for bind in phase] for phase in program.phases]
        sends = len(program.plan.sends)
        first, second = [*chain(*phases[:sends])], [*chain(*phases[sends:])]
        self.parts: tuple[list[BoundLaunch], ...] = first, second, first + second


class Bindings(dict[tuple[Reading, ...], Binding]):
    """For the arrays that a call was given: by the readings of those that it then allocates."""

    def __init__(self, program: Program, buffers: Sequence[int], given: Sequence[Reading]) -> None:
        self.program, self._buffers, self.given = program, buffers, given

    def __missing__(self, new: tuple[Reading, ...]) -> Binding:
        readings = [*self.given]
        for (index, _), reading in zip(self.program.new, new, strict=True):
            readings[index] = reading
        if len(self) == _MOST_NEW:
            self.clear()
        binding = self[new] = Binding(self.program, self._buffers, readings)
        return binding


def bindings_for(
    gpu: Gpu,
    buffer: int | None,
    make_plan: Callable[..., Plan],
    names: tuple[str, ...],
    given: tuple[Reading, ...],
    facts: tuple[Any, ...],
) -> Bindings:
    """For `make_plan(arrays, *facts)`, which is not asked again for the same kinds and facts."""
    try:
        # A thread has its own, since a launch's stream is rewritten in place.
        return _cached_bindings(gpu, buffer, make_plan, names, given, facts, get_ident())
    except TypeError:
        if _is_hashable(facts):
            raise
    # The plan has the better words for an argument that cannot even be a key.
    return _new_bindings(_new_program, gpu, buffer, make_plan, names, given, facts, 0)


def _is_hashable(facts: Hashable) -> bool:
    try:
        hash(facts)
    except TypeError:
        return False
    return True


def _new_bindings(
    program_for: Callable[..., Program],
    gpu: Gpu,
    buffer: int | None,
    make_plan: Callable[..., Plan],
    names: tuple[str, ...],
    given: tuple[Reading, ...],
    facts: tuple[Any, ...],
    thread: int,
) -> Bindings:
    program = program_for(gpu, make_plan, names, tuple([one[0] for one in given]), facts, thread)
    return Bindings(program, () if buffer is None else (buffer,), given)


def _new_program(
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


_cached_program = lru_cache(_MOST_PROGRAMS)(_new_program)
_cached_bindings = lru_cache(_MOST_GIVEN)(partial(_new_bindings, _cached_program))
