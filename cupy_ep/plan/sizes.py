"""The one source of every size and offset in a buffer and in a handle."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from .checks import check_integer
from .nodes import Nodes

if TYPE_CHECKING:
    from ..config import Config

MAX_RANKS = 256
MAX_EXPERTS = 4096
MAX_TOP_K = 32  # A warp holds a token's choices, one to a lane.
MAX_HIDDEN = 32768
MAX_TOKENS = 65536  # A ticket holds a position in 16 bits.

# By default, buffers for more tokens than this forward: they are bound by the network's bandwidth.
FORWARD_ABOVE_TOKENS = 256

# In a handle's data: see RoutingSummary.
ROWS_NEEDED_OFFSET, NUM_TOKENS_OFFSET, DISPATCH_NUMBER_OFFSET = 0, 4, 12
ORIGIN_OFFSET, ROWS_OF_X_OFFSET = 20, 24

SCALE_CHANNELS = 128
VECTOR_BYTES = 16
CACHE_LINE_BYTES = 128

FP8 = "float8_e4m3fn"
TOKEN_DTYPES = ("bfloat16", "float16", "float32")
ITEM_BYTES = {
    "bool": 1,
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
    ticket_bytes: int

    @property
    def scales_offset(self) -> int:
        return round_up(self.payload_bytes, VECTOR_BYTES)

    @property
    def ticket_offset(self) -> int:
        return round_up(self.scales_offset + self.scale_bytes, VECTOR_BYTES)

    @property
    def nbytes(self) -> int:
        return round_up(self.ticket_offset + self.ticket_bytes, CACHE_LINE_BYTES)


def _offsets(parts: dict[str, int]) -> dict[str, int]:
    """Where each part starts if they follow one another, and where all `end`."""
    offsets, end = {}, 0
    for name, nbytes in parts.items():
        offsets[name] = end
        end = round_up(end + nbytes, CACHE_LINE_BYTES)
    return offsets | {"end": end}


def control_offsets(num_ranks: int) -> dict[str, int]:
    """The start of a buffer, which depends on no shape. See endpoint.cuh for the state."""
    words = 2 * 8 * num_ranks
    return _offsets(
        {"state": 48 + 40 * num_ranks, "flags": words, "signals": words, "waits": words}
    )


@dataclass(frozen=True)
class Geometry:
    """A config on a number of ranks."""

    num_ranks: int
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: str
    exact: bool
    nodes: Nodes
    forwards: bool
    masks: bool

    @classmethod
    def of(cls, config: Config, num_ranks: int) -> Geometry:
        num_ranks = check_integer("num_ranks", num_ranks, 1, MAX_RANKS)
        if num_ranks > config.num_experts:
            raise ValueError(
                f"num_ranks must be at most num_experts ({config.num_experts}), got {num_ranks}"
            )
        nodes = Nodes(num_ranks, min(config.ranks_per_node or num_ranks, num_ranks))
        masks = config.on_timeout == "mask"
        by_default = config.max_tokens > FORWARD_ABOVE_TOKENS and not masks
        is_wanted = by_default if config.forward is None else config.forward
        forwards = is_wanted and nodes.has_network and nodes.size > 1
        shape = config.num_experts, config.top_k, config.hidden, config.max_tokens
        return cls(
            num_ranks, *shape, config.dtype, config.reduction == "exact", nodes, forwards, masks
        )

    def local_experts(self, rank: int) -> range:
        return experts_of(rank, self.num_ranks, self.num_experts)

    @cached_property
    def most_local_experts(self) -> int:
        return ceil_div(self.num_experts, self.num_ranks)

    @cached_property
    def bins(self) -> int:
        """What tokens are counted by: experts, ranks and, if they are forwarded, nodes."""
        return self.num_experts + self.num_ranks + self.forwards * len(self.nodes.spans)

    @cached_property
    def is_close_knit(self) -> bool:
        """Whether every rank maps every other, and none goes on without another.

        Only then may a rank write to a peer's result, or read rows that the peer has kept.
        """
        return not (self.nodes.has_network or self.masks)

    @cached_property
    def relays_sum(self) -> bool:
        """A sum at the relay is one more rounding, which an exact reduction cannot have."""
        return self.forwards and not self.exact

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
        """See message.cuh for this and the next."""
        experts = self.most_local_experts
        header = 4 * (2 + experts + (experts if self.exact else 1))
        return round_up(4 + self.nodes.size * header if self.forwards else header, CACHE_LINE_BYTES)

    @cached_property
    def ticket_bytes(self) -> int:
        return round_up(8 + (12 if self.forwards else 8) * self.top_k, 8)

    @cached_property
    def largest_slot_bytes(self) -> int:
        plain = Slot(self.row_bytes, 0, self.ticket_bytes)
        quantized = Slot(self.hidden, 4 * self.scales_per_row, self.ticket_bytes)
        return max(plain.nbytes, quantized.nbytes)

    @cached_property
    def mailbox_bytes(self) -> int:
        announcement = round_up(4 * self.bins, CACHE_LINE_BYTES)
        message = self.header_bytes + self.max_tokens * self.largest_slot_bytes
        return max(message, announcement, self._reply_bytes if self.masks else 0)

    @cached_property
    def mailboxes(self) -> int:
        """In each half: one a source, and room for the replies of replies.cuh."""
        return max(self.num_ranks, self.top_k) if self.exact and not self.masks else self.num_ranks

    @cached_property
    def most_replies_to_one(self) -> int:
        """Rows that a combine sends from one rank to another."""
        return self.max_tokens * (min(self.top_k, self.most_local_experts) if self.exact else 1)

    @cached_property
    def _reply_bytes(self) -> int:
        return round_up(self.most_replies_to_one * self.row_bytes, CACHE_LINE_BYTES)

    @cached_property
    def outbox_bytes(self) -> int:
        return max(self.mailbox_bytes, self._reply_bytes)

    @cached_property
    def buffer_offsets(self) -> dict[str, int]:
        """Where each part of a buffer starts (see exchange.cuh), and where all `end`."""
        outboxes = (1 + self.relays_sum) * self.nodes.most_far_peers
        return _offsets(
            {
                "control": control_offsets(self.num_ranks)["end"],
                "load": 8 * (self.num_ranks + self.most_local_experts),
                "inbox": 2 * self.mailboxes * self.mailbox_bytes,
                "outbox": outboxes * self.outbox_bytes,
                "relay": 2 * self.forwards * self.nodes.most_clients * self.mailbox_bytes,
            }
        )

    @property
    def buffer_bytes(self) -> int:
        return self.buffer_offsets["end"]

    @cached_property
    def routing_offsets(self) -> dict[str, int]:
        """Where each part of a handle's data starts (see routing.cuh), and where all `end`."""
        choices = self.max_tokens * self.top_k
        return _offsets(
            {
                "summary": 32,
                "experts": 4 * choices,
                "weights": 4 * choices,
                "replies": 4 * choices,
                "first_replies": 4 * self.exact * self.num_experts,
                "spans": 8 * self.num_ranks,
                "arrivals": 8 * self.most_arrivals,
                "terms": 8 * self.most_arrivals * self.top_k,
                "parcels": 4 * self.forwards * self.num_ranks,
                "forwarded": 4 * self.relays_sum * self.nodes.most_clients * choices,
            }
        )
