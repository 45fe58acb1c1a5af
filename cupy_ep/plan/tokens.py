"""The inputs of a dispatch."""

from typing import Any, NamedTuple

from .plans import Operands
from .sizes import NUM_TOKENS_OFFSET, Geometry
from .structs import Address


class Tokens(NamedTuple):
    rows: int
    x: Address
    scales: Address
    ids: Address = 0
    ids_are_wide: bool = False
    weights: Address = 0
    live_count: Address = 0
    repeated: Address = 0  # The handle that routes them, if one does.
    first: int = 0  # If they are a piece of a batch: their first row there, and its rows.
    all_rows: int | None = None
    global_scale: float = 1.0
    global_scale_on_gpu: Address = 0  # Takes that one's place.

    @classmethod
    def checked(cls, operands: Operands, geometry: Geometry) -> "Tokens":
        """Of a call whose `x` and `scales` have the right format."""
        given = operands.given
        count = given["x"].shape[0]
        if count > geometry.max_tokens:
            raise ValueError(
                f"x must have at most max_tokens={geometry.max_tokens} rows, got {count}"
            )
        x, scales, choices = operands.input("x"), operands.input("scales"), (count, geometry.top_k)
        ids = operands.input("topk_idx", choices, ("int32", "int64"), any_offset=True)
        weights = operands.input("topk_weights", choices, ("float32",), any_offset=True)
        wide = bool(ids) and given["topk_idx"].dtype == "int64"
        return cls(count, x, scales, ids, wide, weights, operands.scalar("num_tokens", "int32"))

    @property
    def routing(self) -> dict[str, Any]:
        """See Routing in numbering.cuh."""
        ids = {
            "data": self.ids,
            "live_count": self.live_count,
            "rows": self.rows,
            "first": self.first,
            "all_rows": self.rows if self.all_rows is None else self.all_rows,
            "are_wide": self.ids_are_wide,
        }
        return {"ids": ids, "weights": self.weights}

    def part(self, geometry: Geometry, first: int, most_rows: int) -> "Tokens":
        """Of unquantized tokens."""
        choices = first * geometry.top_k
        return self._replace(
            rows=min(most_rows, self.rows - first),
            x=self.x + first * geometry.row_bytes,
            ids=self.ids and self.ids + choices * (8 if self.ids_are_wide else 4),
            weights=self.weights and self.weights + choices * 4,
            first=first,
            all_rows=self.rows,
        )

    def routed_as(self, geometry: Geometry, handle: Address) -> "Tokens":
        """With the ids, and by default the weights, which a handle has kept."""
        at = geometry.handle_offsets
        return self._replace(
            ids=handle + at["experts"],
            weights=self.weights or handle + at["weights"],
            live_count=handle + NUM_TOKENS_OFFSET,
            repeated=handle,
        )
