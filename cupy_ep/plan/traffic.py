"""What a dispatch and a combine send over each link, worked out from the routing alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .formats import Payload
from .sizes import Geometry, ceil_div

_Array = np.ndarray[Any, Any]


class Traffic(NamedTuple):
    """What one rank sends over the network. The twin of the struct in state.cuh."""

    puts: int = 0
    bytes: int = 0
    signals: int = 0

    @classmethod
    def counted_in(cls, state: Any) -> Traffic:
        return cls(*(getattr(state.traffic, name) for name in cls._fields))

    def since(self, earlier: Traffic) -> Traffic:
        return Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))


class Flows:
    """One step's messages. Each array is [sender, receiver]."""

    def __init__(self, num_ranks: int) -> None:
        self.puts, self.put_bytes, self.signals, self.node_bytes = np.zeros(
            (4, num_ranks, num_ranks), np.int64
        )
        # For comparison: with a put for each token and far expert, or for each far expert.
        self.puts_by_token, self.puts_by_expert = np.zeros((2, num_ranks, num_ranks), np.int64)

    def traffic_of(self, rank: int) -> Traffic:
        return Traffic(*(int(a[rank].sum()) for a in (self.puts, self.put_bytes, self.signals)))

    def add_waves(self, sender: int, receiver: int, waves: int, nbytes: int) -> None:
        self.puts[sender, receiver] += waves
        self.put_bytes[sender, receiver] += nbytes
        self.signals[sender, receiver] += waves
        # The credits, for all waves but the first two.
        self.signals[receiver, sender] += max(0, waves - 2)


class Forecast:
    """A dispatch in the expert or batched layout, and its combine."""

    def __init__(
        self,
        geometry: Geometry,
        payload: Payload,
        topk_idx: Sequence[_Array],
        has_fp8_replies: bool = False,
    ) -> None:
        """`topk_idx` has each rank's ids, which must be -1 or experts."""
        self.dispatch, self.combine = Flows(geometry.num_ranks), Flows(geometry.num_ranks)
        self._geometry = geometry
        self._slot_bytes = payload.slot(geometry).nbytes
        self._reply_bytes = geometry.reply_bytes(has_fp8_replies)
        experts = [len(geometry.local_experts(rank)) for rank in range(geometry.num_ranks)]
        self._rank_of = np.repeat(np.arange(geometry.num_ranks), experts)
        for source, ids in enumerate(topk_idx):
            self._add_source(source, ids)
        for flows in (self.dispatch, self.combine):
            np.fill_diagonal(flows.node_bytes, 0)

    def _add_source(self, source: int, ids: _Array) -> None:
        geometry = self._geometry
        ids = np.sort(ids, axis=1)
        token, k = np.nonzero((ids >= 0) & (np.diff(ids, axis=1, prepend=-1) > 0))
        experts = ids[token, k]
        goes_to = np.zeros((geometry.num_ranks, len(ids)), bool)
        goes_to[self._rank_of[experts], token] = True
        choices, hit = (
            np.bincount(self._rank_of[some], minlength=geometry.num_ranks)
            for some in (experts, np.unique(experts))
        )
        slots = goes_to.sum(axis=1)
        reply_bytes = (choices if geometry.exact else slots) * self._reply_bytes

        waves = max(1, ceil_div(len(ids), geometry.wave_tokens))
        index_bytes = waves * geometry.index_bytes
        for node in geometry.nodes.spans:
            ranks = slice(node.start, node.stop)
            relay = source if source in node else geometry.nodes.relay_for(source, node)
            if source in node or geometry.forwards:
                self.dispatch.node_bytes[relay, ranks] += slots[ranks] * self._slot_bytes
            if source in node or geometry.relays_sum:
                self.combine.node_bytes[ranks, relay] += reply_bytes[ranks]
            if source in node:
                continue
            self.dispatch.puts_by_token[source, ranks] = choices[ranks]
            self.combine.puts_by_token[ranks, source] = choices[ranks]
            self.dispatch.puts_by_expert[source, ranks] = hit[ranks]
            self.combine.puts_by_expert[ranks, source] = hit[ranks]

            in_node_message = int(np.logical_or.reduce(goes_to[ranks]).sum())
            tokens_to = (
                {relay: in_node_message} if geometry.forwards else {r: slots[r] for r in node}
            )
            for rank, tokens in tokens_to.items():
                nbytes = geometry.header_bytes + index_bytes + tokens * self._slot_bytes
                self.dispatch.add_waves(source, rank, waves, nbytes)
            replies = {rank: reply_bytes[rank] for rank in node}
            if geometry.relays_sum:
                replies = {relay: in_node_message * self._reply_bytes}
            for rank, nbytes in replies.items():
                self.combine.add_waves(rank, source, waves, index_bytes + nbytes)
