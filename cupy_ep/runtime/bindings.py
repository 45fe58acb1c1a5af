"""A program with the addresses of a call's arrays, and the caches that keep both for later calls.

Addresses tend to recur, since allocators reuse memory. No cache keeps an array alive.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from threading import get_ident
from typing import Any

from ..plan.plans import Operation
from .arrays import describe
from .devices import Gpu
from .footprints import Footprint
from .programs import Program
from .readings import TORCH, Kind, Reading
from .timeline import Allocations

# A call holds its arrays until the GPU is done, in case their memory belongs to another stream's
# pool. That delays their reuse, so an allocation larger than this is not held by a call that runs
# on its framework's current stream.
ALWAYS_HELD_BYTES = 64 << 20

# In place of the kind of an array that cupy_ep has just allocated, on the call's own stream.
_OWN: Any = (0,)

_MOST_PROGRAMS, _MOST_GIVEN, _MOST_NEW = 4096, 1024, 16


class Binding:
    """A program's checked launches for one set of addresses.

    Attributes:
        to_copy: The places of the inputs that the kernels cannot read where they lie.
        launches: None if some input has to be copied, since the copy has another address.
    """

    def __init__(self, program: Program, buffers: tuple[int, ...], readings: list[Reading]) -> None:
        self._readings, self._new = readings, program.new
        self.addresses = addresses = [reading[1] for reading in readings]
        self._large = {}  # The framework of each array that need not always be held, by its place.
        for index, _, end, _ in program.extents:
            kind, address, base, size = readings[index]
            # A storage can be shrunk under its tensors, which keep their shapes and offsets.
            if kind[0] == TORCH and address + end > base + size:
                addresses[index] = 0
            if size > ALWAYS_HELD_BYTES and index not in program.new:
                self._large[index] = kind[0]
        allocators = 0  # The frameworks that the new arrays come from.
        for index in program.new:
            if (kind := readings[index][0]) is not _OWN:
                program.check_new(program.names[index], kind)
                allocators |= kind[0]
        self._allocators = allocators
        follows, leads = program.follows | allocators, program.leads | allocators
        self.footprint = Footprint(buffers, follows, leads, [(program.extents, addresses)])
        self.to_copy = program.check_addresses(addresses)
        program.load()
        self.launches = None if self.to_copy else program.bound_to(addresses)
        self._held: dict[int | None, tuple[list[int], bool, Allocations]] = {}

    def held(self, elsewhere: int | None) -> tuple[list[int], bool, Allocations]:
        """The places of the given arrays that are safe without being held, whether the new ones
        are, and the others' allocations.

        A framework's pool reuses memory only for later work on its own stream. `elsewhere` has
        the frameworks for which that is not the call's, and is None if that cannot be relied on.
        """
        if (held := self._held.get(elsewhere)) is None:
            safe, are_new_safe = [], False
            if elsewhere is not None:
                safe = [index for index, owner in self._large.items() if not owner & elsewhere]
                are_new_safe = not self._allocators & elsewhere
            readings, unheld = enumerate(self._readings), safe + self._new * are_new_safe
            sizes = Allocations([reading[2:] for index, reading in readings if index not in unheld])
            held = self._held[elsewhere] = safe, are_new_safe, sizes
        return held


class Bindings(dict[tuple[Reading | int, ...], Binding]):
    """All Bindings that have the same given arrays. The key is the arrays that a call allocates.

    An allocator's arrays are known by their readings, and cupy_ep's own by their addresses.
    """

    __slots__ = ("_buffers", "given", "program")

    def __init__(
        self, program: Program, buffers: tuple[int, ...], given: tuple[Reading, ...]
    ) -> None:
        self.program, self._buffers, self.given = program, buffers, given

    def __missing__(self, new: tuple[Reading | int, ...]) -> Binding:
        readings = [*self.given]
        for index, key in zip(self.program.new, new, strict=True):
            readings[index] = (_OWN, key, 0, 0) if isinstance(key, int) else key
        if len(self) == _MOST_NEW:
            self.clear()
        binding = self[new] = Binding(self.program, self._buffers, readings)
        return binding


def bindings_for(
    gpu: Gpu,
    buffers: tuple[int, ...],
    operation: Operation,
    given: tuple[Reading, ...],
    facts: tuple[Any, ...],
) -> Bindings:
    """`facts` are a plan's other arguments. For the same facts and Kinds it is made only once."""
    try:
        # A thread has its own, since a launch's stream is rewritten in place.
        return _cached_bindings(gpu, buffers, operation, given, facts, get_ident())
    except TypeError:
        if _is_hashable(facts):
            raise
    # The plan has the better words for an argument that cannot even be a key.
    return _new_bindings(_new_program, gpu, buffers, operation, given, facts, 0)


def _is_hashable(facts: Hashable) -> bool:
    try:
        hash(facts)
    except TypeError:
        return False
    return True


def _new_bindings(
    program_for: Callable[..., Program],
    gpu: Gpu,
    buffers: tuple[int, ...],
    operation: Operation,
    given: tuple[Reading, ...],
    facts: tuple[Any, ...],
    thread: int,
) -> Bindings:
    program = program_for(gpu, operation, tuple([one[0] for one in given]), facts, thread)
    return Bindings(program, buffers, given)


def _new_program(
    gpu: Gpu,
    operation: Operation,
    kinds: tuple[Kind | None, ...],
    facts: tuple[Any, ...],
    thread: int,
) -> Program:
    pairs = zip(operation.arrays, kinds, strict=True)
    given = {name: describe(name, kind, gpu.index) for name, kind in pairs if kind}
    return Program(gpu, operation.plan(given, *facts), operation.arrays, kinds)


_cached_program = lru_cache(_MOST_PROGRAMS)(_new_program)
_cached_bindings = lru_cache(_MOST_GIVEN)(partial(_new_bindings, _cached_program))
