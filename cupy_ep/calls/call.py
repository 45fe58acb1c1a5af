"""One call: its program, and the arrays that this time are bound to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..plan.formats import ArraySpec
from ..plan.plans import Plan
from ..runtime.arrays import contiguous_copy, describe, is_tensor, new_array
from ..runtime.programs import program_for
from ..runtime.submission import Submission

# From a shape and a dtype's name, a contiguous GPU array.
Allocator = Callable[[tuple[int, ...], str], Any]


def check_allocator(allocator: Any) -> None:
    if not callable(allocator):
        raise TypeError(f"allocator must be callable, got {type(allocator).__name__}")


class Call:
    """Making one checks the arguments. The executor does the rest.

    Attributes:
        arrays: By their place in the program's names. `prepare` fills in those that are new.
        arguments: What the launches are bound to: an address for each array, then the start.
    """

    endpoint: Any = None
    # Memory that the launches use, besides the arrays.
    _also_held: Any = None

    def __init__(
        self,
        work: Submission,
        make_plan: Callable[..., Plan],
        names: tuple[str, ...],
        arrays: list[Any],
        facts: tuple[Any, ...],
        allocator: Allocator | None,
    ) -> None:
        self.arrays, self._allocator = arrays, allocator
        # What the work holds: the arrays, but those that came through a protocol as imported.
        self._owners = arrays.copy()
        kinds, self.addresses, self._allocations = work.read(names, self._owners)
        self.program = program_for(work.gpu, make_plan, names, kinds, facts)

    def prepare(self, work: Submission) -> None:
        """All that can fail, apart from the launches themselves."""
        program = self.program
        self.follows, self.leads, self._loose = program.follows, program.leads, program.large
        if self._allocator is not None:
            check_allocator(self._allocator)
        if program.new:
            self._allocate(work)
        self.to_copy = program.check_addresses(self.addresses)
        self.phases = program.phases
        self.arguments = [*self.addresses, 0]
        self._stream = work.stream

    def _allocate(self, work: Submission) -> None:
        self._loose = loose = self._loose.copy()
        if self._allocator is not None:
            for index, spec in self.program.new:
                loose.append((index, self._allocate_by_caller(work, self._allocator, index, spec)))
            return
        with work.as_cupys():
            for index, spec in self.program.new:
                self._owners[index] = array = new_array(spec.storage)
                self.arrays[index] = spec.within(array)
                self.addresses[index] = getattr(array, "bytes", array).data.ptr
                loose.append((index, 0))

    def _allocate_by_caller(
        self, work: Submission, allocator: Allocator, index: int, spec: ArraySpec
    ) -> int:
        """Returns the array's framework."""
        name, storage = self.program.names[index], spec.storage
        array = allocator(storage.shape, storage.dtype)
        owner = [array]
        (kind,), (self.addresses[index],), (self._allocations[index],) = work.read((name,), owner)
        found = kind and describe(name, kind, work.gpu.index)
        if kind is None or found != self.program.plan.operands[name].array:
            raise ValueError(
                f"allocator must return a contiguous {storage.dtype}{list(storage.shape)} for "
                f"{name}, got {found}"
            )
        self._owners[index], self.arrays[index] = owner[0], spec.within(array)
        self.follows |= kind[0]
        self.leads |= kind[0]
        return kind[0]

    def copy_inputs(self, work: Submission) -> None:
        """Those that are strided or misaligned. The work must be ordered by now."""
        operands, names = self.program.plan.operands, self.program.names
        with work.as_cupys():
            for index in self.to_copy:
                array = operands[names[index]].array
                self._owners.append(contiguous_copy(array, self.addresses[index], work.gpu.index))
                self.arguments[index] = self._owners[-1].data.ptr
        self.to_copy = ()

    def hold(self, work: Submission, held: list[Any], allocations: dict[int, int]) -> None:
        """Adds what has to stay alive for the launches that `work` has made."""
        owners, sizes = self._owners, self._allocations
        if work.capture:
            if self._allocator is not None and work.is_torchs_capture:
                owners = [None if is_tensor(owner) else owner for owner in owners]
        elif self._loose and work.stream.ptr == self._stream.ptr:
            # A framework's pool reuses memory only for later work on its own stream.
            owners, sizes = owners.copy(), sizes.copy()
            for index, framework in self._loose:
                if not framework & work.elsewhere:
                    owners[index] = sizes[index] = None
        held += owners, self._also_held
        allocations.update(filter(None, sizes))

    def finish(self, work: Submission) -> Any:
        """After the last launch: the result."""
        return self.arrays
