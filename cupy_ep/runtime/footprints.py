"""What enqueued work uses, by which later work knows whether it has to wait."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

# For each array of a call: its place among the addresses, its first byte and the one after its
# last as offsets from its address, and whether it is written.
Extents = Sequence[tuple[int, int, int, bool]]


class Footprint:
    """Memory is known by its addresses, so it does not matter through which array it is reached.

    Attributes:
        buffers: The identities of the buffers that the work calls.
        uses: For each call its extents and addresses.
        follows, leads: The frameworks whose current streams the work is ordered with: after what
            they have so far, and before what they get later.
    """

    __slots__ = ("_edges", "buffers", "follows", "leads", "uses")

    def __init__(
        self,
        buffers: tuple[int, ...] = (),
        follows: int = 0,
        leads: int = 0,
        uses: list[tuple[Extents, Sequence[int]]] | None = None,
    ) -> None:
        self.buffers, self.follows, self.leads = buffers, follows, leads
        self.uses = uses or []
        self._edges: tuple[int, Sequence[int], Sequence[int]] = 0, (), ()  # Of so many uses.

    @classmethod
    def of_array(cls, address: int, extent: tuple[int, int], is_written: bool) -> Footprint:
        return cls(uses=[([(0, *extent, is_written)], [address])])

    def add(self, other: Footprint) -> None:
        self.buffers += tuple(buffer for buffer in other.buffers if buffer not in self.buffers)
        self.uses += other.uses
        self.follows |= other.follows
        self.leads |= other.leads

    def conflicts_with(self, other: Footprint) -> bool:
        return any(map(other.buffers.__contains__, self.buffers)) or self.races_with(other)

    def races_with(self, other: Footprint) -> bool:
        """Whether one writes memory that the other reads or writes."""
        (used, written), (their_used, their_written) = self._ranges(), other._ranges()
        return _intersect(written, their_used) or _intersect(used, their_written)

    def _ranges(self) -> tuple[Sequence[int], Sequence[int]]:
        # Not before they are needed, which on a single stream is never.
        # By their number, since another thread may be adding to a capture's.
        if (edges := self._edges)[0] != len(self.uses):
            uses = self.uses.copy()
            ranges = sorted(
                (addresses[index] + first, addresses[index] + end, is_written)
                for extents, addresses in uses
                for index, first, end, is_written in extents
                if first < end
            )
            self._edges = edges = len(uses), _edges_of(ranges), _edges_of(r for r in ranges if r[2])
        return edges[1:]


def _edges_of(ranges: Iterable[tuple[int, int, bool]]) -> list[int]:
    """The starts and ends, in turn, of the union of sorted ranges."""
    edges: list[int] = []
    for start, end, _ in ranges:
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += start, end
    return edges


def _intersect(some: Sequence[int], others: Sequence[int]) -> bool:
    few, many = (some, others) if len(some) < len(others) else (others, some)
    for start, end in zip(few[::2], few[1::2], strict=True):
        # Both ends must lie in the same gap.
        gap = bisect_right(many, start)
        if gap % 2 or bisect_left(many, end) != gap:
            return True
    return False
