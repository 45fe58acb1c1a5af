"""A plan made ready to run on one GPU, for arrays at any addresses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, compress, pairwise, starmap
from operator import add, le, or_

from ..plan.kernels import Launch, Overlap
from ..plan.plans import Plan
from ..plan.sizes import FP8, VECTOR_BYTES
from .arrays import cupys_dtype, describe
from .devices import BoundLaunch, Gpu, Launcher
from .overlaps import overlap_launcher
from .readings import CUPY, RESULT, Kind
from .streams import RelaxedCapture

# The parts of a call that can be enqueued alone. BOTH is SEND, then RECEIVE. RECEIVE is JOINT, the
# launches that the peers' calls cannot end without, and then the REST.
SEND, RECEIVE, BOTH, JOINT, REST = range(5)


class Program:
    """Arrays are known by their place in `names`, of which a call need not use all.

    Attributes:
        new, new_names: The place and the name of each array that a call has to allocate.
        storages, cupys_storages: The shapes and dtypes of the contiguous arrays that hold them.
        views: The place and the spec of those that may be more than their storage.
        extents, follows, leads: As in a Footprint. A Binding adds the frameworks of new arrays.
        phases, parts: Slices of its launches: one for each phase, and one for each of SEND to REST.
    """

    def __init__(
        self, gpu: Gpu, plan: Plan, names: Sequence[str], kinds: Sequence[Kind | None]
    ) -> None:
        self.plan, self.names, self._gpu = plan, names, gpu
        self._operands = operands = {names.index(name): one for name, one in plan.operands.items()}
        new = {index: one.new for index, one in operands.items() if one.new}
        self.new, self.new_names = [*new], [names[index] for index in new]
        self.storages = [spec.storage[:2] for spec in new.values()]
        self.cupys_storages = [(shape, cupys_dtype(dtype)) for shape, dtype in self.storages]
        self.views = [(i, one) for i, one in new.items() if one.column_stride or one.dtype == FP8]
        self.extents = [(i, *one.array.extent, one.is_written) for i, one in operands.items()]
        self._nbytes = [i in operands and operands[i].array.nbytes for i in range(len(names))]
        self._has_gaps = any(one.array.strides and not one.is_written for one in operands.values())
        self.follows = self.leads = 0
        for name, kind in zip(names, kinds, strict=True):
            framework = kind[0] if kind else 0
            self.follows |= framework
            # CuPy's stream would otherwise put every call of a program that works on other streams
            # in one queue, merely because a Dispatched holds CuPy arrays.
            is_field = name.endswith("handle") or "." in name
            self.leads |= 0 if is_field and framework == CUPY | RESULT else framework
        edges = [0, *accumulate(map(len, (*plan.sends, *plan.receives)))]
        self.phases = [*starmap(slice, pairwise(edges))]
        receive, rest = edges[len(plan.sends)], edges[len(plan.sends) + plan.joint]
        cuts = (0, receive), (receive, None), (0, None), (receive, rest), (rest, None)
        self.parts = [*starmap(slice, cuts)]
        self._launchers: list[Launcher] = []

    def load(self) -> None:
        """Loading can wait for running kernels, so all is loaded before a call's first launch."""
        if not self._launchers:
            with RelaxedCapture():
                for kernel in self.plan.spare_kernels:
                    self._gpu.load(kernel)
                self._launchers = [*map(self._launcher, self.plan.launches)]

    def _launcher(self, launch: Launch | Overlap) -> Launcher:
        if isinstance(launch, Overlap):
            return overlap_launcher(self._gpu, launch, self.names)
        return self._gpu.launcher(launch, self.names)

    def bound_to(self, addresses: Sequence[int]) -> list[BoundLaunch]:
        return [bind(addresses) for bind in self._launchers]

    def check_new(self, name: str, kind: Kind | None) -> None:
        """An array that a caller's allocator has made."""
        found, wanted = (
            kind and describe(name, kind, self._gpu.index),
            self.plan.operands[name].array,
        )
        if found != wanted:
            raise ValueError(
                f"allocator must return a contiguous {wanted.dtype}{list(wanted.shape)} for "
                f"{name}, got {found}"
            )

    def check_addresses(self, addresses: Sequence[int]) -> Sequence[int]:
        """Returns the places of the inputs that have to be copied."""
        # The common case, with no loop in Python: all is aligned and nothing overlaps.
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
