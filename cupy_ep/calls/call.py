"""One call: its program, and the arrays that this time are bound to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..plan.plans import Operation
from ..runtime.arrays import contiguous_copy, is_tensor, new_array
from ..runtime.bindings import OWN, bindings_for
from ..runtime.devices import BoundLaunch
from ..runtime.submission import Submission
from ..runtime.timeline import Allocations

# From a shape and a dtype's name, a contiguous GPU array.
Allocator = Callable[[tuple[int, ...], str], Any]


def check_allocator(allocator: Any) -> None:
    if not callable(allocator):
        raise TypeError(f"allocator must be callable, got {type(allocator).__name__}")


class Call:
    """Making one checks the arguments. The executor does the rest.

    Attributes:
        arrays: By their place in the operation's. `prepare` fills in those that are new.
        start: The number by which the kernels know a call that is split in two, else 0.
    """

    def __init__(
        self,
        work: Submission,
        operation: Operation,
        arrays: list[Any],
        facts: tuple[Any, ...],
        allocator: Allocator | None,
        endpoint: Any = None,
        share: Any = None,
        known: tuple[Any, ...] = (),
    ) -> None:
        """`share` is that of a direct result which the call uses. For `known` see `work.read`."""
        if allocator is not None:
            check_allocator(allocator)
        self.arrays, self.endpoint, self.start = arrays, endpoint, 0
        self._allocator, self._stream = allocator, work.stream.ptr
        buffers = (endpoint.identity,) if endpoint else ()
        self._memory, self._also_held = endpoint and endpoint.memory, share
        given, self._owners = work.read(operation.arrays, arrays, known)
        self._bindings = bindings_for(work.gpu, buffers, operation, given, facts)
        self.program = self._bindings.program

    def prepare(self, work: Submission) -> None:
        """All that can fail, apart from the launches themselves."""
        self.binding = binding = self._bindings[self._allocate(work) if self.program.new else ()]
        self.footprint, self.to_copy = binding.footprint, binding.to_copy
        self._launches = binding.launches

    def _allocate(self, work: Submission) -> tuple[Any, ...]:
        program, allocator = self.program, self._allocator
        if allocator is None:
            with work.as_cupys():
                made = owners = [*map(new_array, program.storages)]
            readings = tuple([(OWN, getattr(one, "bytes", one).data.ptr, 0, 0) for one in made])
        else:
            made = [allocator(shape, dtype) for shape, dtype, _ in program.storages]
            readings, owners = work.read(program.new_names, made)
        self._owners = self._owners.copy()
        for (index, spec), array, owner in zip(program.new, made, owners, strict=True):
            self._owners[index] = owner
            self.arrays[index] = spec.within(array) if spec.column_stride else array
        return readings

    def copy_inputs(self, work: Submission) -> None:
        """Those that are strided or misaligned. The work must be ordered by now."""
        operands, addresses = self.program.plan.operands, [*self.binding.addresses]
        with work.as_cupys():
            for index in self.to_copy:
                array = operands[self.program.names[index]].array
                copy = contiguous_copy(array, addresses[index], work.gpu.index)
                self._also_held, addresses[index] = (self._also_held, copy), copy.data.ptr
        self.to_copy, self._launches = (), self.program.bound_to(addresses)

    def launch(self, work: Submission, part: int) -> None:
        stream = work.stream.ptr
        for launch in self._launches[self.program.parts[part]]:
            launch(stream, self.start)

    def phases(self) -> list[list[BoundLaunch]]:
        return [self._launches[phase] for phase in self.program.phases]

    def held(self, work: Submission) -> tuple[Any, Allocations]:
        """What has to stay alive for the launches that `work` has made, and its allocations."""
        is_plain = work.capture is None and work.stream.ptr == self._stream
        safe, allocations = self.binding.held(work.elsewhere if is_plain else None)
        if self._allocator is not None and work.is_torchs_capture:
            safe = [index for index, owner in enumerate(self._owners) if is_tensor(owner)]
        # A Graph holds its buffers, and is refused once one is closed: so that frees the memory.
        memory = None if work.capture and work.capture.is_ours else self._memory
        held = [*self._owners, self._also_held, memory]
        for index in safe:
            held[index] = None
        return held, allocations

    def finish(self, work: Submission) -> Any:
        """After the last launch: the result."""
        return self.arrays
