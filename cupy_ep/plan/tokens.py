"""The inputs of a dispatch."""

from collections.abc import Mapping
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
    columns: int = 0  # Of the ids and of the weights, which in an arena may be fewer than top_k.
    weight_columns: int = 0
    counts: Address = 0  # See Tokens in send_tokens.cuh for these three.
    counts_are_wide: bool = False
    keep_repeats: bool = False

    @classmethod
    def checked(cls, operands: Operands, geometry: Geometry) -> "Tokens":
        """Of a call whose `x` and `scales` have the right format."""
        count = operands.given["x"].shape[0]
        if count > geometry.max_tokens:
            raise ValueError(
                f"x must have at most max_tokens={geometry.max_tokens} rows, got {count}"
            )
        tokens = cls(count, operands.input("x"), operands.input("scales"))
        tokens = tokens.with_choices(operands, geometry)
        return tokens._replace(live_count=operands.scalar("num_tokens", "int32"))

    def with_choices(self, operands: Operands, geometry: Geometry) -> "Tokens":
        """With "topk_idx" and "topk_weights", whichever are given."""
        given, shape = operands.given, (self.rows, None if geometry.arena else geometry.top_k)
        ids = operands.input("topk_idx", shape, ("int32", "int64"), any_offset=True)
        weights = operands.input("topk_weights", shape, ("float32",), any_offset=True)
        return self._replace(
            ids=ids,
            ids_are_wide=bool(ids) and given["topk_idx"].dtype == "int64",
            weights=weights,
            columns=given["topk_idx"].shape[1] if ids else 0,
            weight_columns=given["topk_weights"].shape[1] if weights else 0,
        )

    @property
    def routing(self) -> dict[str, Any]:
        """See Routing in choices.cuh."""
        ids = {
            "data": self.ids,
            "live_count": self.live_count,
            "rows": self.rows,
            "first": self.first,
            "all_rows": self.rows if self.all_rows is None else self.all_rows,
            "are_wide": self.ids_are_wide,
            "columns": {"actual": self.columns},
        }
        columns = {"actual": self.weight_columns}
        return {"ids": ids, "weights": self.weights, "weight_columns": columns}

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

    def routed_as(self, handle: Address, at: Mapping[str, int], top_k: int) -> "Tokens":
        """With the ids, and by default the weights, which a handle has kept at those offsets."""
        return self._replace(
            ids=handle + at["experts"],
            weights=self.weights or handle + at["weights"],
            live_count=handle + NUM_TOKENS_OFFSET,
            repeated=handle,
            columns=top_k,
            weight_columns=self.weight_columns if self.weights else top_k,
        )
