"""DeepEP's interfaces: V1's `Buffer` and V2's `ElasticBuffer`. See docs/deepep.md."""

import sys
from typing import Any

import numpy as np

from .buffer import Buffer
from .elastic import ElasticBuffer, EPHandle
from .sizing import Config
from .utils import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
]

topk_idx_t: Any


def __getattr__(name: str) -> Any:
    if name != "topk_idx_t":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return sys.modules.get("torch", np).int64
