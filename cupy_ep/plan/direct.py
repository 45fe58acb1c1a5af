"""The symmetric memory of a direct result: its x, its scales and its y."""

import math
from typing import NamedTuple

from .formats import ResultFormat
from .sizes import Geometry, round_up

_ALIGNMENT = 512


class DirectLayout(NamedTuple):
    """The same on every rank. x is at offset 0."""

    capacity: int
    scales_offset: int
    y_offset: int
    nbytes: int

    @classmethod
    def of(cls, geometry: Geometry, form: ResultFormat) -> "DirectLayout":
        """`form` is rank 0's, whose result is the largest."""
        payload, rows = form.payload, form.rows
        scale_rows = math.prod(rows.shape[:-1]) * (form.scale_column_stride or rows.shape[-1])
        scales_offset = round_up(rows.capacity * payload.row_bytes, _ALIGNMENT)
        y_offset = round_up(scales_offset + scale_rows * payload.scale_bytes, _ALIGNMENT)
        nbytes = round_up(y_offset + rows.capacity * geometry.row_bytes + 1, _ALIGNMENT)
        return cls(rows.capacity, scales_offset, y_offset, nbytes)


class DirectMemory(NamedTuple):
    """One direct result, on all ranks."""

    layout: DirectLayout
    number: int  # Counts the buffer's direct results.
    table: int  # The address of `address_table`'s numbers, as uint64.


def address_table(layout: DirectLayout, addresses: list[int]) -> list[int]:
    """Each rank's x, then each rank's y."""
    return addresses + [address + layout.y_offset for address in addresses]
