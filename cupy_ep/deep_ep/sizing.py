"""DeepEP's tuning object and size hints. The bytes that a caller passes are reserved up front."""

from dataclasses import dataclass
from typing import Any

from .. import Config as NativeConfig

_HINTED_TOKENS = 1024
_HINTED_TOP_K = 16
# DeepEP's hints assume nodes of this size.
_RANKS_PER_NODE = 8
# For the metadata beside each row, and for the buffer in which weights are summed.
_EXTRA_BYTES_A_TOKEN = 1024
# A low-latency call fits its buffer whole, so that it holds no SM before its hook.
LOW_LATENCY_OPTIONS: dict[str, Any] = {"reduction": "exact", "max_buffer_bytes": 1 << 62}
_FEWEST_TOKENS, _MOST_TOKENS = 256, 4096


@dataclass
class Config:
    """Accepted wherever DeepEP takes one. Its numbers tune nothing here."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return _HINTED_TOKENS * _bytes_a_token(hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Outboxes and relays take up to as much again."""
        has_network = num_ranks > _RANKS_PER_NODE
        return has_network * self.get_nvl_buffer_size_hint(hidden_bytes, num_ranks) * 5 // 4


def _bytes_a_token(row_bytes: int, num_ranks: int) -> int:
    return 2 * num_ranks * (row_bytes + _EXTRA_BYTES_A_TOKEN)


def tokens_for(num_nvl_bytes: int, row_bytes: int, num_ranks: int) -> int:
    """The `max_tokens` with which a buffer for normal dispatches starts."""
    tokens = num_nvl_bytes // _bytes_a_token(row_bytes, num_ranks)
    return min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS)


def low_latency_bytes(max_tokens: int, hidden: int, num_ranks: int, num_experts: int) -> int:
    """For the two buffers that calls in flight can need."""
    shape = num_experts, min(num_experts, _HINTED_TOP_K), hidden, max_tokens
    config = NativeConfig(*shape, ranks_per_node=_RANKS_PER_NODE, **LOW_LATENCY_OPTIONS)
    return 2 * config.buffer_bytes(num_ranks) + 2**20
