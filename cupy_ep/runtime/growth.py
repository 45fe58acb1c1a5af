"""Foresees how NVSHMEM's heap grows, since NVSHMEM tears it down if it cannot.

NVSHMEM takes the first free block that fits. If none does, it adds the whole request, rounded up
to its granularity, to the heap's end. The heap never shrinks.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ..plan.sizes import round_up

ALIGNMENT = 512


@dataclass
class HeapMap:
    """Methods take the `used` blocks, as sizes by address.

    Attributes:
        start, end: Between these, all is free that cupy_ep does not use.
        is_shared: Unless another library allocates there too, so that nothing is known to be.
    """

    start: int
    end: int
    granularity: int
    is_shared: bool

    def free_blocks(self, used: Mapping[int, int]) -> dict[int, int]:
        blocks, first = {}, self.start
        for address in () if self.is_shared else (*sorted(used), self.end):
            if first < address:
                blocks[first] = address - first
            first = address + used.get(address, 0)
        return blocks

    def fit(self, nbytes: int, used: Mapping[int, int]) -> int | None:
        """The address that NVSHMEM would give, if it need not grow."""
        return next((at for at, size in self.free_blocks(used).items() if size >= nbytes), None)

    def growth(self, nbytes: int, used: Mapping[int, int]) -> int:
        """The least by which the heap has to grow."""
        if self.fit(nbytes, used) is not None:
            return 0
        free = self.free_blocks(used).items()
        at_the_end = sum(size for address, size in free if address + size == self.end)
        return round_up(nbytes - at_the_end, self.granularity)
