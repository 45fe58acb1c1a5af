"""One call: its program, and the arrays that this time are bound to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..plan.plans import Plan
from ..runtime.arrays import contiguous_copy, is_tensor, new_array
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
    # Memory that the launches use, besides the arrays and the buffer.
    _also_held: Any = None
    _new_frameworks: tuple[int, ...] = ()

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
        program, endpoint = self.program, self.endpoint
        if self._allocator is not None:
            check_allocator(self._allocator)
        if program.new:
            self._allocate(work)
        buffers = (endpoint.identity,) if endpoint else ()
        self._binding = program.bind(
            buffers, self.addresses, self._allocations, self._new_frameworks
        )
        self.footprint, self.to_copy = self._binding.footprint, self._binding.to_copy
        self._parts, self.arguments, self._stream = program.parts, [*self.addresses, 0], work.stream
        self._memory = endpoint and endpoint.memory

    def _allocate(self, work: Submission) -> None:
        program, allocator = self.program, self._allocator
        addresses, allocations = [*self.addresses], [*self._allocations]
        if allocator is None:
            with work.as_cupys():
                made = owners = [new_array(storage) for storage in program.storages]
            starts = [getattr(array, "bytes", array).data.ptr for array in made]
            found: Sequence[Any] = starts, [None] * len(made)
            self._new_frameworks = (0,) * len(made)
        else:
            made = [allocator(shape, dtype) for shape, dtype, _ in program.storages]
            kinds, *found = work.read(program.new_names, owners := made.copy())
            self._new_frameworks = program.frameworks_of_new(kinds)
        for (index, spec), array, owner, *place in zip(
            program.new, made, owners, *found, strict=True
        ):
            self.arrays[index], self._owners[index] = spec.within(array), owner
            addresses[index], allocations[index] = place
        self.addresses, self._allocations = tuple(addresses), tuple(allocations)

    def copy_inputs(self, work: Submission) -> None:
        """Those that are strided or misaligned. The work must be ordered by now."""
        operands, names = self.program.plan.operands, self.program.names
        with work.as_cupys():
            for index in self.to_copy:
                array = operands[names[index]].array
                self._owners.append(contiguous_copy(array, self.addresses[index], work.gpu.index))
                self.arguments[index] = self._owners[-1].data.ptr
        self.to_copy = ()

    def launch(self, work: Submission, part: int) -> None:
        arguments, stream = self.arguments, work.stream.ptr
        for launch in self._parts[part]:
            launch(arguments, stream)

    def held(self, work: Submission) -> tuple[Any, dict[int, int]]:
        """What has to stay alive for the launches that `work` has made, and its allocations."""
        owners, allocations = self._owners, self._binding.allocations
        if work.capture:
            if self._allocator is not None and work.is_torchs_capture:
                owners = [None if is_tensor(owner) else owner for owner in owners]
        elif self._binding.loose and work.stream.ptr == self._stream.ptr:
            # A framework's pool reuses memory only for later work on its own stream.
            owners, sizes = owners.copy(), [*self._allocations]
            for index, framework in self._binding.loose:
                if not framework & work.elsewhere:
                    owners[index] = sizes[index] = None
            allocations = dict(filter(None, sizes))
        return (owners, self._also_held, self._memory), allocations

    def finish(self, work: Submission) -> Any:
        """After the last launch: the result."""
        return self.arrays
