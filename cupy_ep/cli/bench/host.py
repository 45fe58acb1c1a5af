"""Times the host's share of eager calls."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle
from typing import Any, NamedTuple

from ...buffer import Buffer
from ...cluster import LocalCluster
from ...runtime.libraries import cupy
from .cases import Exchange, Host
from .tools import random_bfloat16, require

# Few enough that the GPU's queue never makes the host wait.
_CALLS, _ROUNDS = 100, 20


class HostTime(NamedTuple):
    """One line of the report, in microseconds. PyTorch's is None if that is not installed."""

    step: str
    cupy_us: float | None
    torch_us: float | None = None

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = "The host's microseconds for an eager call, by the inputs' framework."
        return legend, ("CuPy", "PyTorch")

    def cells(self) -> list[str]:
        return ["-" if number is None else f"{number:.1f}" for number in self[1:]]


def measure(host: Host) -> list[HostTime]:
    with cupy.cuda.Stream.null, LocalCluster(host.exchange.config, 1) as cluster:
        (buffer,) = cluster.buffers
        ours, theirs = _native_times(buffer, host.exchange, lambda array: array), {}
        if find_spec("torch"):
            convert = import_module("torch").from_dlpack
            theirs = _native_times(buffer, host.exchange, convert)
            theirs |= _adapter_times(buffer, host.exchange, convert)
    return [HostTime(step, ours.get(step), theirs.get(step)) for step in ours | theirs]


def _inputs(case: Exchange, count: int, convert: Callable[[Any], Any]) -> list[list[Any]]:
    """Sets of tokens, ids, weights, and an array for the tokens that come back."""
    x, ids = random_bfloat16((case.tokens + count, case.hidden), 0), cupy.asarray(case.routing(0))
    weights, out = cupy.full(ids.shape, 1 / case.top_k, "float32"), cupy.zeros_like(x)
    spans = [slice(first, first + case.tokens) for first in range(count)]
    return [[*map(convert, (x[span], ids.copy(), weights.copy(), out[span]))] for span in spans]


def _native_times(
    buffer: Buffer, case: Exchange, convert: Callable[[Any], Any]
) -> dict[str, float]:
    got, sets = buffer.empty_dispatched(), _inputs(case, _CALLS * _ROUNDS, convert)
    y, handle, clock = convert(got.x), got.handle, _Clock(buffer)

    def with_out(suffix: str, used: list[list[Any]]) -> None:
        clock.time("dispatch" + suffix, lambda x, i, w, _: buffer.dispatch(x, i, w, out=got), used)
        clock.time("combine" + suffix, lambda x, i, w, o: buffer.combine(y, handle, out=o), used)

    # Two sets in turn, so that no call has the addresses of the one before.
    with_out("", two := _inputs(case, 2, convert))
    with_out(", new addresses", sets)
    for x, ids, weights, out in two:
        buffer.combine(y, buffer.dispatch(x, ids, weights, out=got).handle, out=out)
        require((cupy.from_dlpack(out) == cupy.from_dlpack(x)).all(), "the tokens that came back")
    clock.split("dispatch", lambda x, i, w, _: buffer.start_dispatch(x, i, w, out=got), two)
    clock.split("combine", lambda x, i, w, o: buffer.start_combine(y, handle, out=o), two)
    clock.time("dispatch, allocating", lambda x, i, w, _: buffer.dispatch(x, i, w), two)
    clock.time("combine, allocating", lambda x, i, w, o: buffer.combine(y, handle), two)
    return clock.medians()


def _adapter_times(
    buffer: Buffer, case: Exchange, convert: Callable[[Any], Any]
) -> dict[str, float]:
    adapter, clock = import_module("cupy_ep.torch"), _Clock(buffer)
    for suffix, wants_gradients in (("", False), (", with grad", True)):
        two = _inputs(case, 2, convert)
        for x, _, weights, _ in two:
            x.requires_grad = weights.requires_grad = wants_gradients
        got = adapter.dispatch(buffer, *two[0][:3])
        clock.time(
            f"torch.dispatch{suffix}", lambda x, i, w, _: adapter.dispatch(buffer, x, i, w), two
        )
        clock.time(f"torch.combine{suffix}", adapter.combine, [[buffer, got.x, got]])
        require(adapter.combine(buffer, got.x, got).equal(two[0][0]), "the tokens that came back")
    return clock.medians()


class _Clock:
    def __init__(self, buffer: Buffer) -> None:
        self._settle = buffer.check
        self._rounds: dict[str, list[float]] = defaultdict(list)

    def time(self, step: str, call: Callable[..., Any], sets: list[list[Any]]) -> None:
        turns = cycle(sets)
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            for _ in range(_CALLS):
                call(*next(turns))
            self._rounds[step].append(time.perf_counter() - start)
            self._settle()

    def split(self, step: str, start: Callable[..., Any], sets: list[list[Any]]) -> None:
        turns = cycle(sets)
        for _ in range(_ROUNDS):
            starting = waiting = 0.0
            for _ in range(_CALLS):
                before = time.perf_counter()
                pending = start(*next(turns))
                between = time.perf_counter()
                pending.wait()
                starting, waiting = (
                    starting + between - before,
                    waiting + time.perf_counter() - between,
                )
            self._rounds[f"start_{step}"].append(starting)
            self._rounds[f"{step}'s wait"].append(waiting)
            self._settle()

    def medians(self) -> dict[str, float]:
        return {step: 1e6 * statistics.median(r) / _CALLS for step, r in self._rounds.items()}
