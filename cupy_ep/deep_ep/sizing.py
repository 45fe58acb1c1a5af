"""DeepEP's tuning object and size hints, and how the bytes that a caller gives become arenas."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

from ..config import Config as NativeConfig
from ..config import geometry_of
from ..plan.checks import check_integer
from ..plan.sizes import (
    CACHE_LINE_BYTES,
    MAX_EXPERTS,
    MAX_HIDDEN,
    MAX_TOKENS,
    USUAL_TOP_K,
    ArenaLayout,
    Geometry,
    ceil_div,
    default_buffer_bytes,
    round_up,
)

MIB = 1 << 20
# DeepEP's hints assume nodes of this size.
RANKS_PER_NODE = 8

# A slot's flags take 264 bytes, so this keeps them to a fifteenth of a link.
_LINK_BYTES_A_SLOT, _FEWEST_SLOTS, _MOST_SLOTS = 4096, 32, 4096
# The least mailbox holds two slots of the widest rows, or of many rows where ranks cannot share
# mailboxes. A spare arena's is smaller on many ranks, since most often that is never used.
_SHARED_MAILBOX_BYTES, _UNSHARED_MAILBOX_BYTES = 288 << 10, MIB
_BYTES_OF_ALL_MAILBOXES, _LEAST_MAILBOX_BYTES = 8 * MIB, 128 << 10
# More would make no normal call faster.
_NORMAL_WINDOW = 256


@dataclass
class Config:
    """Only `num_sms` tunes anything here."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """All that normal calls need, also across nodes."""
        hidden = ceil_div(check_integer("hidden_bytes", hidden_bytes, 0, 4 * MAX_HIDDEN), 2)
        normal = ArenaSpec.of(num_ranks, RANKS_PER_NODE, forwards=True)
        spare = 2 * ArenaSpec.of(num_ranks, RANKS_PER_NODE, is_spare=True).least_bytes
        return normal.bytes_for_normal_calls(hidden, USUAL_TOP_K, _NORMAL_WINDOW) + spare

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


@dataclass(frozen=True)
class ArenaSpec:
    """All that is known of an arena before its size.

    Attributes:
        config: The smallest shape of call, with the arena's nodes, masks and timeout.
        is_spare: Whether the DeepEP buffer was made for the other kind of calls.
    """

    config: NativeConfig
    num_ranks: int
    is_spare: bool

    @classmethod
    def of(
        cls,
        num_ranks: int,
        ranks_per_node: int,
        *,
        forwards: bool = False,
        masks: bool = False,
        is_spare: bool = False,
        timeout: float = NativeConfig.timeout,
    ) -> ArenaSpec:
        config = NativeConfig(
            num_experts=check_integer("num_ranks", num_ranks, 1, None),
            top_k=1,
            hidden=8,
            max_tokens=MAX_TOKENS,
            timeout=timeout,
            ranks_per_node=ranks_per_node,
            forward=forwards,
            on_timeout="mask" if masks else "raise",
        )
        return cls(config, num_ranks, is_spare)

    def _geometry(self, layout: ArenaLayout) -> Geometry:
        return geometry_of(self.config, self.num_ranks, layout)

    @property
    def shares_mailboxes(self) -> bool:
        return self._geometry(ArenaLayout(_FEWEST_SLOTS, 0)).is_p2p_only

    @cached_property
    def _least(self) -> Geometry:
        mailbox = _UNSHARED_MAILBOX_BYTES
        if self.shares_mailboxes:
            mailbox = _SHARED_MAILBOX_BYTES * ceil_div(USUAL_TOP_K // 2, self.num_ranks)
        if self.is_spare:
            share = round_up(_BYTES_OF_ALL_MAILBOXES // self.num_ranks, CACHE_LINE_BYTES)
            mailbox = max(min(mailbox, share), _LEAST_MAILBOX_BYTES)
        return self._geometry(ArenaLayout(_slots_for(2 * mailbox), mailbox))

    @property
    def least_bytes(self) -> int:
        return self._least.buffer_bytes

    def layout(self, nbytes: int) -> ArenaLayout:
        """The largest within so many bytes, or else the least."""
        least = self._least
        assert least.arena is not None
        slots = _slots_for(nbytes // least.links)
        empty, one_line = (
            self._geometry(ArenaLayout(slots, size)).buffer_bytes for size in (0, CACHE_LINE_BYTES)
        )
        mailbox = (nbytes - empty) // (one_line - empty) * CACHE_LINE_BYTES
        return ArenaLayout(slots, mailbox) if mailbox > least.mailbox_bytes else least.arena

    def bytes_for(
        self, num_experts: int, top_k: int, hidden: int, tokens: int, *, exact: bool
    ) -> int:
        """The bytes with which a call of so many tokens a rank, up to 4096, is short."""
        shape = replace(self._least, num_experts=num_experts, top_k=top_k, hidden=hidden)
        shape, tokens = replace(shape, exact=exact), min(tokens, _MOST_SLOTS)

        def fits(mebibytes: int) -> bool:
            return shape.in_arena(self.layout(mebibytes * MIB)).window >= tokens

        # More bytes can mean more flags, and so a little less for the mailboxes.
        nbytes = bisect_left(range(1 << 24), True, key=fits) * MIB * 65 // 64
        return round_up(max(nbytes, self.least_bytes), MIB)

    def bytes_for_normal_calls(
        self, hidden: int, top_k: int, tokens: int, *, exact: bool = False
    ) -> int:
        """Normal calls may be long, so these are within the default bound."""
        needed = self.bytes_for(
            MAX_EXPERTS, top_k, hidden, min(tokens, _NORMAL_WINDOW), exact=exact
        )
        return max(min(needed, default_buffer_bytes(self.num_ranks)), self.least_bytes)


def _slots_for(link_bytes: int) -> int:
    return min(max(link_bytes // _LINK_BYTES_A_SLOT // 16 * 16, _FEWEST_SLOTS), _MOST_SLOTS)


def low_latency_bytes(max_tokens: int, hidden: int, num_ranks: int, num_experts: int) -> int:
    """For the two arenas that calls in flight can need, with masks or without."""
    experts = check_integer("num_experts", num_experts, num_ranks, MAX_EXPERTS)
    shape = (
        # On one node a slot has room for every choice, which `split_bytes` counts on.
        max(experts, USUAL_TOP_K * num_ranks) if num_ranks <= RANKS_PER_NODE else experts,
        USUAL_TOP_K,
        check_integer("hidden", hidden, 1, MAX_HIDDEN),
        check_integer("num_max_dispatch_tokens_per_rank", max_tokens, 1, MAX_TOKENS),
    )
    each = ArenaSpec.of(num_ranks, RANKS_PER_NODE, masks=True).bytes_for(*shape, exact=True)
    each = max(each, ArenaSpec.of(num_ranks, RANKS_PER_NODE).least_bytes)
    return (
        2 * each + ArenaSpec.of(num_ranks, RANKS_PER_NODE, forwards=True, is_spare=True).least_bytes
    )


def split_bytes(
    normal: ArenaSpec,
    low_latency: ArenaSpec,
    nvl_bytes: int,
    rdma_bytes: int,
    low_latency_mode: bool,
) -> tuple[int, int]:
    """V1's bytes: those of the normal arena, and those of each low-latency one."""
    total = nvl_bytes + rdma_bytes
    wanted = min(rdma_bytes, total - normal.least_bytes) // 2 if low_latency_mode else 0
    ranks, usual = normal.num_ranks, default_buffer_bytes(normal.num_ranks)
    if low_latency.shares_mailboxes and ranks <= RANKS_PER_NODE:
        # Then a token's choices are spread over the links, and the hint is far more than is needed.
        share = (ceil_div(USUAL_TOP_K, ranks) + 0.25) / USUAL_TOP_K
        wanted = min(wanted, max(int(wanted * share), usual // 2))
    each = max(wanted, low_latency.least_bytes)
    return min(total - 2 * each, usual), each
