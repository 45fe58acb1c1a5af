"""Calls as pure functions of arrays, from which the adapters for compilers are made.

A compiled program holds no Buffer, Handle or MoE. So an op is a hashable value of strings and
numbers, with two methods that take the same arrays:

- `results(*arrays)` reads only shapes and dtypes. It checks them, and returns by name the shape and
  dtype of each array that `run` allocates, in that order.
- `run(site, *arrays)` enqueues the call, and returns its results by name.
"""

from ..compilers import untraced
from .exchange import Combine, CombineBackward, CombineWeights, Dispatch, Routing
from .layers import Layer, Route
from .site import Site

__all__ = [
    "Combine",
    "CombineBackward",
    "CombineWeights",
    "Dispatch",
    "Layer",
    "Route",
    "Routing",
    "Site",
    "untraced",
]
