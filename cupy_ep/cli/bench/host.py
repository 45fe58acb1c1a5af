"""Times the host's share of an eager call with `out=`."""

import statistics
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from ...cluster import LocalCluster
from ...runtime.libraries import cupy
from .cases import Host
from .tools import random_bfloat16, require

# Few enough that the GPU's queue never makes the host wait.
_CALLS, _ROUNDS = 100, 20


class HostTime(NamedTuple):
    """One line of the report, in microseconds. PyTorch's is None if that is not installed."""

    step: str
    cupy_us: float
    torch_us: float | None = None

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = "The host's microseconds for an eager call with out=, by the inputs' framework."
        return legend, ("CuPy", "PyTorch")

    def cells(self) -> list[str]:
        return ["-" if number is None else f"{number:.1f}" for number in self[1:]]


def measure(host: Host) -> list[HostTime]:
    frameworks = [lambda array: array]
    if find_spec("torch"):
        frameworks.append(import_module("torch").from_dlpack)
    with cupy.cuda.Stream.null:
        columns = [_times(host, convert) for convert in frameworks]
    return list(map(HostTime, ("dispatch", "combine"), *columns))


def _times(host: Host, convert: Callable[[Any], Any]) -> list[float]:
    case = host.exchange
    shape, ids = (case.tokens, case.hidden), case.routing(0)
    with LocalCluster(case.config, 1) as cluster:
        (buffer,) = cluster.buffers
        got = buffer.empty_dispatched()
        # Two sets in turn, so that no call has the addresses of the one before.
        xs = [random_bfloat16(shape, seed) for seed in (0, 1)]
        outs = [cupy.empty_like(x) for x in xs]
        weights = [cupy.full(ids.shape, 1 / case.top_k, "float32") for _ in xs]
        inputs = [
            [*map(convert, (x, cupy.asarray(ids), w))] for x, w in zip(xs, weights, strict=True)
        ]
        y, targets = convert(got.x), [*map(convert, outs)]

        def dispatch(turn: int) -> None:
            buffer.dispatch(*inputs[turn], out=got)

        def combine(turn: int) -> None:
            buffer.combine(y, got.handle, out=targets[turn])

        times = [_microseconds(call, buffer.check) for call in (dispatch, combine)]
        for turn, (x, out) in enumerate(zip(xs, outs, strict=True)):
            dispatch(turn)
            combine(turn)
            require((out == x).all(), "the tokens that came back")
    return times


def _microseconds(call: Callable[[int], None], settle: Callable[[], None]) -> float:
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for number in range(_CALLS):
            call(number % 2)
        rounds.append(time.perf_counter() - start)
        settle()
    return 1e6 * statistics.median(rounds) / _CALLS
