"""One rank's share of a direct result: memory that its peers write to and read from."""

from typing import Any

from ..plan.direct import DirectLayout, DirectMemory, address_table
from ..runtime.libraries import cupy


class DirectShare:
    def __init__(
        self, layout: DirectLayout, number: int, rank: int, addresses: list[int], owner: Any
    ) -> None:
        """`addresses` has each rank's share as mapped here, and `owner` keeps them valid."""
        self._table = cupy.asarray(address_table(layout, addresses), "uint64")
        self.plan = DirectMemory(layout, number, self._table.data.ptr)
        device = self._table.device.id
        memory = cupy.cuda.UnownedMemory(addresses[rank], layout.nbytes, owner, device)
        offsets = {"x": 0, "scales": layout.scales_offset, "y": layout.y_offset}
        self.pointers = {name: cupy.cuda.MemoryPointer(memory, at) for name, at in offsets.items()}

    def holds(self, field: str, address: int) -> bool:
        return self.pointers[field].ptr == address
