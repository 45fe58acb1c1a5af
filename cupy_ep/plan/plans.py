"""A plan: all that can be known of a call before its arrays have addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .builds import GATHER_ITEMS
from .checks import check_array
from .formats import ArraySpec
from .kernels import Kernel, Launch, Overlap, Phase
from .paths import Path
from .sizes import ITEM_BYTES, VECTOR_BYTES, ceil_div
from .structs import Address, Argument

_MOST_GATHERING_BLOCKS = 1024


class Description(NamedTuple):
    """An array, without its address."""

    shape: tuple[int, ...]
    dtype: str
    item_bytes: int
    strides: tuple[int, ...] | None = None  # In bytes; None if the array is C-contiguous.

    @classmethod
    def of(cls, spec: ArraySpec) -> Description:
        """Of the storage for `spec`."""
        return cls(spec.storage.shape, spec.dtype, ITEM_BYTES[spec.dtype])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def extent(self) -> tuple[int, int]:
        """Its first byte and the one after its last, counted from its address."""
        if self.strides is None or not self.nbytes:
            return 0, self.nbytes
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + self.item_bytes

    def gathering(self, to: int, address: int) -> Launch:
        """Makes a contiguous copy of the array at `address`, which has up to three axes."""
        extents, strides = (1, 1, *self.shape)[-3:], (0, 0, *(self.strides or ()))[-3:]
        items = math.prod(self.shape)
        if self.strides is None:
            extents, strides = (1, 1, items), (0, 0, self.item_bytes)
        return GATHER_ITEMS.launch(
            min(ceil_div(items + 1, GATHER_ITEMS.threads), _MOST_GATHERING_BLOCKS),
            **{"to": to, "from": address},
            extents=extents,
            strides=strides,
            item_bytes=self.item_bytes,
        )


class Operand(NamedTuple):
    """An array that a call reads or writes."""

    array: Description
    alignment: int
    is_written: bool = False
    new: ArraySpec | None = None  # What to allocate, if the caller has not given it.


class Plan(NamedTuple):
    """The launches name their operands by `Argument`s.

    A call that is split in two enqueues only its `sends` at first.
    """

    operands: Mapping[str, Operand]
    sends: Sequence[Sequence[Launch | Overlap]]
    receives: Sequence[Phase] = ()
    path: Path | None = None
    form: Any = None  # The ResultFormat of a dispatch.
    tokens: int = 0  # The rows of its x.
    joint: int = 0  # So many of the first `receives` can only end beside the peers'.
    spare_kernels: Sequence[Kernel] = ()  # Loaded with its own, for later calls of other lengths.

    @property
    def launches(self) -> list[Launch | Overlap]:
        return [launch for phase in (*self.sends, *self.receives) for launch in phase]


@dataclass(frozen=True, eq=False)
class Operation:
    """A kind of call: `plan(given, *facts)`, and the names of all arrays that it can have."""

    plan: Callable[..., Plan]
    arrays: tuple[str, ...]


class Operands(dict[str, Operand]):
    """Checks the arrays that a call was given, and collects them for its plan."""

    def __init__(self, given: Mapping[str, Description]) -> None:
        self.given = given

    def required(self, name: str) -> Description:
        if name not in self.given:
            raise TypeError(f"{name} must be a GPU array, got None")
        return self.given[name]

    def input(
        self,
        name: str,
        shape: tuple[int | None, ...] | None = None,
        dtypes: Sequence[str] = (),
        *,
        any_offset: bool = False,
    ) -> Address:
        """0 if it was not given. Without a `shape`, the caller has checked it."""
        if (array := self.given.get(name)) is None:
            return 0
        if shape is not None:
            check_array(name, array, shape, dtypes)
        self[name] = Operand(array, array.item_bytes if any_offset else VECTOR_BYTES)
        return Argument(name)

    def scalar(self, name: str, dtype: str) -> Address:
        """An input of one item, with one axis or none."""
        if array := self.given.get(name):
            check_array(name, array._replace(shape=array.shape or (1,)), (1,), (dtype,))
        return self.input(name, any_offset=True)

    def updated(self, name: str, spec: ArraySpec) -> Address:
        """A caller's counters, which may lie at any offset. 0 if they were not given."""
        if name not in self.given:
            return 0
        address = self.output(name, spec)
        self[name] = self[name]._replace(alignment=self.given[name].item_bytes)
        return address

    def output(self, name: str, spec: ArraySpec) -> Argument:
        """One that was not given is allocated for each call."""
        if (array := self.given.get(name)) is None:
            self[name] = Operand(Description.of(spec), VECTOR_BYTES, True, spec)
            return Argument(name)
        if array.nbytes and array.strides and not spec.column_stride:
            raise ValueError(f"{name} must be contiguous, got strides {array.strides}")
        check_array(name, array, spec.shape, (spec.dtype,))
        if spec.column_stride:
            _check_column_major(name, array, spec.column_stride)
        self[name] = Operand(array, array.item_bytes if spec.column_stride else VECTOR_BYTES, True)
        return Argument(name)


def _check_column_major(name: str, array: Description, column_stride: int) -> None:
    shape, item = array.shape, array.item_bytes
    wanted = (shape[-1] * column_stride * item, item, column_stride * item)[-len(shape) :]
    dense = [item * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    found = zip(shape, array.strides or dense, wanted, strict=True)
    if array.nbytes and any(extent > 1 and got != stride for extent, got, stride in found):
        raise ValueError(f"{name} must have the strides {wanted}, got {array.strides}")
