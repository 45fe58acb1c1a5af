"""The one source of every size and offset in a buffer and in a handle."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from .nodes import Nodes

MAX_RANKS = 256
MAX_EXPERTS = 4096
MAX_TOP_K = 32  # A warp holds a token's choices, one to a lane.
# An arena's kernels have room for so many, unless a call has more. So its ranks need not agree.
USUAL_TOP_K = 16
MAX_HIDDEN = 32768
MAX_TOKENS = 1 << 18  # A flag holds a token's number in 18 bits.

# By default, buffers for more tokens than this forward: they are bound by the network's bandwidth.
FORWARD_ABOVE_TOKENS = 256

# In a handle's data: see Summary in handle.cuh.
ROWS_NEEDED_OFFSET, NUM_TOKENS_OFFSET, ROWS_OF_X_OFFSET = 0, 4, 8
DISPATCH_NUMBER_OFFSET, ORIGIN_OFFSET = 12, 16
_DENSE_TOKENS = 256

# By default a buffer takes up to so much for each rank, within these bounds. It stays within a
# quarter of that if it then still has the window that a decode needs.
_DEFAULT_BYTES_A_RANK, _LEAST_DEFAULT_BYTES, _MOST_DEFAULT_BYTES = 8 << 20, 128 << 20, 1 << 30
_DECODE_WINDOW, _LEAST_DEFAULT_WINDOW = 256, 8

SCALE_CHANNELS = 128
VECTOR_BYTES = 16
CACHE_LINE_BYTES = 128

FP8 = "float8_e4m3fn"
TOKEN_DTYPES = ("bfloat16", "float16", "float32")
ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", FP8), 1),
    **dict.fromkeys(("bfloat16", "float16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64"), 8),
}


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def padded_top_k(columns: int, stated: int = 0) -> int:
    """What a call's kernels are compiled for in an arena, if that was made for `stated` choices."""
    return next(most for most in (stated, USUAL_TOP_K, MAX_TOP_K) if most >= max(columns, 1))


def experts_of(rank: int, num_ranks: int, num_experts: int) -> range:
    """Contiguous blocks; the first `num_experts % num_ranks` ranks hold one more."""
    fewest, larger = num_experts // num_ranks, num_experts % num_ranks  # Symbols have no divmod.
    first = rank * fewest + min(rank, larger)
    return range(first, first + fewest + (rank < larger))


@dataclass(frozen=True)
class Slot:
    """One token in a dispatch message: its payload, its scales, then its metadata."""

    payload_bytes: int
    scale_bytes: int
    metadata_bytes: int

    @property
    def scales_offset(self) -> int:
        return round_up(self.payload_bytes, VECTOR_BYTES)

    @property
    def metadata_offset(self) -> int:
        return round_up(self.scales_offset + self.scale_bytes, VECTOR_BYTES)

    @property
    def filled_bytes(self) -> int:
        return round_up(self.metadata_offset + self.metadata_bytes, VECTOR_BYTES)

    @property
    def nbytes(self) -> int:
        return round_up(self.filled_bytes, CACHE_LINE_BYTES)


def _offsets(parts: dict[str, int]) -> dict[str, int]:
    """Where each part starts if they follow one another, and where all `end`."""
    offsets, end = {}, 0
    for name, nbytes in parts.items():
        offsets[name] = end
        end = round_up(end + nbytes, CACHE_LINE_BYTES)
    return offsets | {"end": end}


class ArenaLayout(NamedTuple):
    """An arena is a buffer whose calls bring their own shapes. So its parts lie where these say."""

    most_window: int
    mailbox_bytes: int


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
    window: int  # The slots of a link.
    arena: ArenaLayout | None = None

    def in_arena(self, arena: ArenaLayout) -> Geometry:
        """With the largest window that fits its mailboxes, or else 0."""
        windows, placed = _windows_below(arena.most_window + 1), replace(self, arena=arena)
        fitting = bisect_right(
            windows, arena.mailbox_bytes, key=lambda one: replace(placed, window=one).needed_bytes
        )
        return replace(placed, window=[0, *windows][fitting])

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
    def is_p2p_only(self) -> bool:
        """Whether every rank maps every other, and none goes on without another."""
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

    def reply_bytes(self, is_fp8: bool) -> int:
        """A row as a combine sends it: see reply.cuh."""
        fp8_bytes = round_up(self.hidden + round_up(self.scales_per_row, 8), VECTOR_BYTES)
        return fp8_bytes if is_fp8 else self.row_bytes

    @cached_property
    def header_bytes(self) -> int:
        """See message.cuh for this and the next two."""
        header = 4 * (2 + (self.bins if self.is_p2p_only else self.most_local_experts))
        return round_up(header * (self.nodes.size if self.forwards else 1), CACHE_LINE_BYTES)

    @cached_property
    def metadata_bytes(self) -> int:
        return round_up(8 * self.top_k + 4 * (self.top_k if self.forwards else 1), 8)

    @cached_property
    def largest_slot_bytes(self) -> int:
        plain = Slot(self.row_bytes, 0, self.metadata_bytes)
        quantized = Slot(self.hidden, 4 * self.scales_per_row, self.metadata_bytes)
        return max(plain.nbytes, quantized.nbytes)

    @cached_property
    def wave_tokens(self) -> int:
        """See link.cuh for this and all up to `buffer_bytes`."""
        return self.window if self.max_tokens <= self.window else self.window // 2

    @cached_property
    def index_bytes(self) -> int:
        return round_up(4 * self.wave_tokens, CACHE_LINE_BYTES)

    def _bytes_with(self, slot_bytes: int) -> int:
        """Of a mailbox or an outbox."""
        if not self.nodes.has_network:
            return self.header_bytes + round_up(self.window * slot_bytes, CACHE_LINE_BYTES)
        wave_bytes = self.index_bytes + round_up(self.wave_tokens * slot_bytes, CACHE_LINE_BYTES)
        return self.header_bytes + self.window // self.wave_tokens * wave_bytes

    @cached_property
    def needed_bytes(self) -> int:
        """Of a mailbox. See kSharesMailboxes in reply_rows.cuh, also for `links`."""
        own_rows = min(self.top_k, self.most_local_experts)
        rows = ceil_div(self.top_k, self.links) if self.is_p2p_only else own_rows
        return self._bytes_with(max(self.largest_slot_bytes, self.exact * rows * self.row_bytes))

    @cached_property
    def mailbox_bytes(self) -> int:
        return self.arena.mailbox_bytes if self.arena else self.needed_bytes

    @cached_property
    def most_window(self) -> int:
        return self.arena.most_window if self.arena else self.window

    @cached_property
    def counted_experts(self) -> int:
        """That the statistics have room for."""
        return ceil_div(MAX_EXPERTS, self.num_ranks) if self.arena else self.most_local_experts

    @cached_property
    def links(self) -> int:
        if self.exact and self.is_p2p_only and not self.arena:
            return max(self.num_ranks, self.top_k)
        return self.num_ranks + (self.nodes.most_relay_links if self.forwards else 0)

    @cached_property
    def link_bytes(self) -> int:
        half = self.most_window * CACHE_LINE_BYTES + self.mailbox_bytes
        return round_up(152 + 8 * self.most_window, CACHE_LINE_BYTES) + 2 * half

    @cached_property
    def buffer_offsets(self) -> dict[str, int]:
        """Where each part of a buffer starts, and where all `end`."""
        rdma_peers = self.nodes.most_rdma_peers
        for_rows = self.nodes.most_clients if self.relays_sum else rdma_peers
        if self.arena:
            for_rows = max(for_rows, rdma_peers)
        for_weights = 0 if self.arena else rdma_peers * self._bytes_with(4 * self.top_k)
        return _offsets(
            {
                "state": 120 + round_up(28 * self.num_ranks, 8),
                "statistics": 8 * (3 * self.num_ranks + self.counted_experts),
                "links": self.links * self.link_bytes,
                "outboxes": max(for_rows * self.mailbox_bytes, for_weights),
            }
        )

    @property
    def buffer_bytes(self) -> int:
        return self.buffer_offsets["end"]

    @cached_property
    def dense_tokens(self) -> int:
        """See handle.cuh for this and the rest."""
        return min(self.most_window, _DENSE_TOKENS)

    def handle_offsets(self, own_tokens: int) -> dict[str, int]:
        """Where each part of a handle starts, if it has room for so many tokens of its rank."""
        choices = 4 * own_tokens * self.top_k
        parts = {"data": 24 + 8 * self.num_ranks + 4 * self.bins}
        parts |= dict.fromkeys(("experts", "weights", "positions", "ordinals"), choices)
        offsets = dict(zip((*parts, "spans"), accumulate(parts.values(), initial=0), strict=True))
        offsets["spans"] = round_up(offsets["spans"], 8)
        return offsets | {"arrivals": offsets["spans"] + 8 * self.max_tokens}

    def arrivals_in_handle(self, capacity: int) -> int:
        """Of a result with so many rows."""
        return min(self.num_ranks * self.dense_tokens + capacity, self.most_arrivals)

    def handle_bytes(self, capacity: int, own_tokens: int) -> int:
        arrivals = self.arrivals_in_handle(capacity) * (8 + 8 * self.top_k)
        return self.handle_offsets(own_tokens)["arrivals"] + arrivals


def default_buffer_bytes(num_ranks: int) -> int:
    """The bound, if a caller names none."""
    return min(max(_DEFAULT_BYTES_A_RANK * num_ranks, _LEAST_DEFAULT_BYTES), _MOST_DEFAULT_BYTES)


def _windows_below(end: int) -> list[int]:
    """Two waves, each of a size that many batches divide."""
    return [*range(2, min(32, end), 2), *range(32, end, 16)]


@lru_cache(maxsize=256)
def bounded(whole: Geometry, max_bytes: int | None) -> Geometry:
    """With the largest window that fits."""
    windows = _windows_below(whole.max_tokens)

    def bytes_of(window: int) -> int:
        return replace(whole, window=window).buffer_bytes

    def largest_within(nbytes: int) -> int:
        if whole.buffer_bytes <= nbytes:
            return whole.window
        return [0, *windows][bisect_right(windows, nbytes, key=bytes_of)]

    if max_bytes is None:
        bound = default_buffer_bytes(whole.num_ranks)
        window = max(largest_within(bound // 4), min(largest_within(bound), _DECODE_WINDOW))
        return replace(whole, window=max(window, min(_LEAST_DEFAULT_WINDOW, whole.max_tokens)))
    if not (window := largest_within(max_bytes)):
        raise ValueError(
            f"max_buffer_bytes must be at least {min(map(bytes_of, (*windows[:1], whole.window)))} "
            f"for this config on {whole.num_ranks} ranks, got {max_bytes}"
        )
    return replace(whole, window=window)
