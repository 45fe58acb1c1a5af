"""V1's extension module, from which callers import `Config` and `EventHandle`."""

from cupy_ep.deep_ep import Config, EventHandle, topk_idx_t

__all__ = ["Config", "EventHandle", "topk_idx_t"]
