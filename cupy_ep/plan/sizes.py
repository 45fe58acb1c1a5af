"""The one source of every size and offset in a buffer and in a handle."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from .checks import check_integer

if TYPE_CHECKING:
    from ..config import Config

MAX_RANKS = 256
MAX_EXPERTS = 4096
MAX_TOP_K = 32  # A warp holds a token's choices, one to a lane.
MAX_HIDDEN = 32768
MAX_TOKENS = 65536  # A ticket holds a position in 16 bits.

SCALE_CHANNELS = 128
VECTOR_BYTES = 16
CACHE_LINE_BYTES = 128

FP8 = "float8_e4m3fn"
TOKEN_DTYPES = ("bfloat16", "float16", "float32")
ITEM_BYTES = {
    "uint8": 1,
    FP8: 1,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "int32": 4,
    "int64": 8,
}


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def experts_of(rank: int, num_ranks: int, num_experts: int) -> range:
    """Contiguous blocks; the first `num_experts % num_ranks` ranks hold one more."""
    fewest, larger = divmod(num_experts, num_ranks)
    first = rank * fewest + min(rank, larger)
    return range(first, first + fewest + (rank < larger))


@dataclass(frozen=True)
class Slot:
    """One token in a dispatch message: its payload, its scales, then its ticket."""

    payload_bytes: int
    scale_bytes: int
    top_k: int

    @property
    def scales_offset(self) -> int:
        return round_up(self.payload_bytes, VECTOR_BYTES)

    @property
    def ticket_offset(self) -> int:
        return round_up(self.scales_offset + self.scale_bytes, VECTOR_BYTES)

    @property
    def nbytes(self) -> int:
        return round_up(self.ticket_offset + 8 * (self.top_k + 1), CACHE_LINE_BYTES)


@dataclass(frozen=True)
class Geometry:
    """A config on a number of ranks. A buffer is its state, its flags, then its inbox."""

    num_ranks: int
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: str
    exact: bool

    @classmethod
    def of(cls, config: Config, num_ranks: int) -> Geometry:
        num_ranks = check_integer("num_ranks", num_ranks, 1, MAX_RANKS)
        if num_ranks > config.num_experts:
            raise ValueError(
                f"num_ranks must be at most num_experts ({config.num_experts}), got {num_ranks}"
            )
        if config.ranks_per_node is not None and config.ranks_per_node < num_ranks:
            raise ValueError(
                f"ranks_per_node must be None or at least num_ranks ({num_ranks}), got "
                f"{config.ranks_per_node}: all ranks must be on one node"
            )
        shape = config.num_experts, config.top_k, config.hidden, config.max_tokens
        return cls(num_ranks, *shape, config.dtype, config.reduction == "exact")

    def local_experts(self, rank: int) -> range:
        return experts_of(rank, self.num_ranks, self.num_experts)

    @cached_property
    def most_local_experts(self) -> int:
        return ceil_div(self.num_experts, self.num_ranks)

    @cached_property
    def bins(self) -> int:
        """What tokens are counted by: experts and ranks."""
        return self.num_experts + self.num_ranks

    @cached_property
    def most_arrivals(self) -> int:
        return self.num_ranks * self.max_tokens

    @cached_property
    def row_bytes(self) -> int:
        return self.hidden * ITEM_BYTES[self.dtype]

    @cached_property
    def scales_per_row(self) -> int:
        return ceil_div(self.hidden, SCALE_CHANNELS)

    @cached_property
    def header_bytes(self) -> int:
        return round_up(4 * (2 + self.most_local_experts), CACHE_LINE_BYTES)

    @cached_property
    def largest_slot_bytes(self) -> int:
        plain = Slot(self.row_bytes, 0, self.top_k)
        quantized = Slot(self.hidden, 4 * self.scales_per_row, self.top_k)
        return max(plain.nbytes, quantized.nbytes)

    @cached_property
    def mailbox_bytes(self) -> int:
        announcement = round_up(4 * self.bins, CACHE_LINE_BYTES)
        return max(self.header_bytes + self.max_tokens * self.largest_slot_bytes, announcement)

    @cached_property
    def mailboxes(self) -> int:
        """In each half: one a source, and in an exact reduction room for top_k replies a token."""
        return max(self.num_ranks, self.top_k) if self.exact else self.num_ranks

    @cached_property
    def flags_offset(self) -> int:
        return round_up(8 * (2 + self.num_ranks), CACHE_LINE_BYTES)

    @cached_property
    def inbox_offset(self) -> int:
        return round_up(self.flags_offset + 2 * 8 * self.num_ranks, CACHE_LINE_BYTES)

    @cached_property
    def buffer_bytes(self) -> int:
        return self.inbox_offset + 2 * self.mailboxes * self.mailbox_bytes

    @cached_property
    def routing_offsets(self) -> dict[str, int]:
        """Where each part of a handle's data starts (see routing.cuh), and where all `end`."""
        choices = self.max_tokens * self.top_k
        parts = {
            "summary": 16,
            "experts": 4 * choices,
            "weights": 4 * choices,
            "replies": 4 * choices,
            "sources": 4 * self.num_ranks,
            "arrivals": 8 * self.most_arrivals,
            "terms": 8 * self.most_arrivals * self.top_k,
        }
        offsets, end = {}, 0
        for name, nbytes in parts.items():
            offsets[name] = end
            end = round_up(end + nbytes, CACHE_LINE_BYTES)
        return offsets | {"end": end}
