"""DeepEP V1's interface, on cupy_ep's buffers: `from cupy_ep import deep_ep`.

docs/deepep.md lists what differs.
"""

import sys
from typing import Any

import numpy as np

from .buffer import Buffer
from .events import EventHandle, EventOverlap
from .sizing import Config

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]

topk_idx_t: Any


def __getattr__(name: str) -> Any:
    if name != "topk_idx_t":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return sys.modules.get("torch", np).int64
