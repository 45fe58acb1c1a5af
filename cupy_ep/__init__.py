"""Expert-parallel dispatch and combine for Mixture-of-Experts models, safe in CUDA graphs.

The names below are the public API. So are `cupy_ep.torch`, `cupy_ep.jax` and
`cupy_ep.transformers`, which have to be imported by name. Every other module and name may change.
"""

from . import deep_ep, experts, ops, plots, reference
from .buffer import Buffer
from .checkpoint import Checkpoint
from .cluster import LocalCluster
from .config import Config
from .errors import CapacityError, ConfigMismatchError, Error, PeerTimeoutError, RoutingError
from .experts import Experts
from .graph import Graph, capture
from .group import Group, init
from .launcher import spawn
from .layout import get_dispatch_layout
from .moe import MoE
from .pending import Pending
from .placement import Placement, balance
from .plan.paths import Path
from .results import Dispatched, DispatchLayout, Handle, Statistics
from .router import Router
from .runtime import environment as _environment
from .runtime.dlpack import Fp8Array

_environment.give_cupy_a_cache()

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "CapacityError",
    "Checkpoint",
    "Config",
    "ConfigMismatchError",
    "DispatchLayout",
    "Dispatched",
    "Error",
    "Experts",
    "Fp8Array",
    "Graph",
    "Group",
    "Handle",
    "LocalCluster",
    "MoE",
    "Path",
    "PeerTimeoutError",
    "Pending",
    "Placement",
    "Router",
    "RoutingError",
    "Statistics",
    "balance",
    "capture",
    "deep_ep",
    "experts",
    "get_dispatch_layout",
    "init",
    "ops",
    "plots",
    "reference",
    "spawn",
]
