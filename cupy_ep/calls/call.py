"""One call: its program, and the arrays that this time are bound to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import filterfalse, starmap
from operator import attrgetter
from typing import Any

from ..plan.formats import ArraySpec
from ..plan.plans import Operation
from ..plan.sizes import FP8
from ..runtime.arrays import is_tensor, new_array
from ..runtime.bindings import bindings_for
from ..runtime.devices import BoundLaunch
from ..runtime.dlpack import Fp8Array
from ..runtime.exports import result_type
from ..runtime.footprints import Footprint
from ..runtime.programs import REST
from ..runtime.submission import Submission
from ..runtime.timeline import Allocations

# From a shape and a dtype's name, a contiguous GPU array.
Allocator = Callable[[tuple[int, ...], str], Any]

_address_of = attrgetter("data.ptr")


@dataclass(frozen=True)
class OwnAllocator:
    """An allocator that cupy_ep supplies, so that its arrays need no check.

    They are of the framework of the call's first array, and of that framework's current stream.
    """

    make: Allocator
    address_of: Callable[[Any], int]

    def __call__(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.make(shape, dtype)


def check_allocator(allocator: Any) -> None:
    if not callable(allocator):
        raise TypeError(f"allocator must be callable, got {type(allocator).__name__}")


class Call:
    """Making one checks the arguments. The executor does the rest.

    Attributes:
        arrays: In the order of the operation's names. `prepare` allocates the missing results.
        start: The number by which the kernels know a call that is split in two, else 0.
        read_at_wait: The inputs that a caller may still write between the start and the wait.
    """

    start = 0
    read_at_wait: tuple[str, ...] = ()
    _new_owners: Sequence[Any] = ()

    def __init__(
        self,
        work: Submission,
        operation: Operation,
        arrays: list[Any],
        facts: tuple[Any, ...],
        allocator: Allocator | None,
        endpoint: Any = None,
        also_held: Any = None,
        known: tuple[Any, ...] = (),
    ) -> None:
        """`facts` are the other arguments of the operation's plan, and must be hashable.

        `also_held` lives until the GPU is done with the call. For `known` see `work.read`.
        """
        if allocator is not None:
            check_allocator(allocator)
        self.arrays, self.endpoint = arrays, endpoint
        self._allocator, self._stream = allocator, work.stream.ptr
        buffers = (endpoint.identity,) if endpoint else ()
        self._memory, self._also_held = endpoint and endpoint.memory, also_held
        given, self._owners = work.read(operation.arrays, arrays, known)
        self._bindings = bindings = bindings_for(work.gpu, buffers, operation, given, facts)
        self.program = bindings.program

    def prepare(self, work: Submission) -> Footprint:
        """All that can fail, apart from the launches themselves."""
        self.binding = binding = self._bindings[self._allocate(work) if self.program.new else ()]
        self._launches, self._addresses = binding.launches, binding.addresses
        self._to_copy = binding.to_copy
        return binding.footprint

    @property
    def writes_early(self) -> bool:
        """Whether some rank may write its result while another still reads its inputs."""
        plan = self.program.plan
        is_direct = plan.path is not None and plan.path.name == "direct"
        return is_direct or plan.tokens > self.endpoint.geometry.window

    def keep_clear_of(self, other: Footprint) -> None:
        """Makes a prepared call read copies of those inputs that `other` writes."""
        for index, first, end, is_written in self.program.extents:
            if Footprint.of_array(self._addresses[index], (first, end), False).races_with(other):
                name, path = self.program.names[index], self.program.plan.path
                # Peers fetch a direct y from where it lies.
                if is_written or (name == "y" and path and path.fetched):
                    raise ValueError(f"{name} must not overlap another rank's result")
                self._launches, self._to_copy = None, sorted({*self._to_copy, index})

    def _allocate(self, work: Submission) -> tuple[Any, ...]:
        """Returns what tells the new arrays from those of other calls: see Bindings."""
        program, arrays = self.program, self.arrays.copy()
        if self._allocator is None:
            with work.as_cupys():
                made = self._new_owners = [*starmap(result_type(), program.cupys_storages)]
            keys = tuple(map(_address_of, made))
        elif type(own := self._allocator) is OwnAllocator:
            made = self._new_owners = [*starmap(own.make, program.storages)]
            keys = tuple(map(own.address_of, made))
        else:
            made = [*starmap(self._allocator, program.storages)]
            keys, self._new_owners = work.read(program.new_names, made)
        for index, array in zip(program.new, made, strict=True):
            arrays[index] = array
        for index, spec in program.views:
            is_bytes = spec.dtype == FP8 and self._allocator is None
            arrays[index] = spec.within(Fp8Array(arrays[index]) if is_bytes else arrays[index])
        self.arrays = arrays
        return keys

    def _copy_inputs(self, work: Submission, places: Sequence[int]) -> list[BoundLaunch]:
        operands, addresses = self.program.plan.operands, [*self._addresses]
        with work.as_cupys():
            for index in places:
                array = operands[self.program.names[index]].array
                copy = new_array(ArraySpec((array.nbytes,), "uint8"))
                gathering = array.gathering(copy.data.ptr, self.binding.addresses[index])
                work.gpu.launch(gathering, work.stream)
                self._also_held, addresses[index] = (self._also_held, copy), copy.data.ptr
        self._launches, self._addresses = self.program.bound_to(addresses), addresses
        return self._launches

    def launches(self, work: Submission, part: int) -> list[BoundLaunch]:
        """The work must be ordered by now, since inputs may have to be copied."""
        if part == REST and self._to_copy:
            names = self.program.names
            self._copy_inputs(work, [i for i in self._to_copy if names[i] in self.read_at_wait])
        return (self._launches or self._copy_inputs(work, self._to_copy))[self.program.parts[part]]

    def held(self, work: Submission) -> tuple[Any, Allocations]:
        """What has to stay alive for the launches that `work` has made, and its allocations."""
        owners, new, memory = self._owners, self._new_owners, self._memory
        is_plain = work.capture is None and work.stream.ptr == self._stream
        safe, are_new_safe, allocations = self.binding.held(work.elsewhere if is_plain else None)
        if safe:
            owners = [owner for index, owner in enumerate(owners) if index not in safe]
        if work.capture:
            if self._allocator is not None and work.is_torchs_capture:
                owners, new = [*filterfalse(is_tensor, (*owners, *new))], ()
            # A Graph holds its buffers, and is refused once one is closed, which frees the memory.
            memory = None if work.capture.is_ours else memory
        return (owners, None if are_new_safe else new, self._also_held, memory), allocations

    @property
    def footprint(self) -> Footprint:
        """Once it is prepared."""
        return self.binding.footprint

    def sequel(self, work: Submission) -> Call | None:
        """Prepared launches that could not be planned before this call's had run."""
        return None

    def finish(self, work: Submission) -> Any:
        """After the last launch: the result."""
        return self.arrays
