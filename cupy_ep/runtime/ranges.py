"""NVTX ranges, by which a profiler names the calls."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .libraries import nvtx

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def annotated(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    name = f"cupy_ep.{function.__name__}"

    @functools.wraps(function)
    def in_range(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nvtx.RangePush(name)
        try:
            return function(*args, **kwargs)
        finally:
            nvtx.RangePop()

    return in_range
