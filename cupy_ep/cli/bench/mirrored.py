"""Checks and times one rank whose peers are its own mirror image.

It does a real rank's work, really waits, and has the L2 cache to itself. Only the link is missing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from ...buffer import Buffer
from ...calls.endpoint import Endpoint
from ...config import geometry_of
from ...graph import Graph, capture
from ...runtime.devices import current_gpu
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import Exchange, Mirrored
from .tools import ROUNDS, fill_randomly, l2_flusher
from .workload import Baseline, Workload

_IN_A_ROW = 40


class Latency(NamedTuple):
    """One line of the report."""

    step: str
    time_us: float

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            f"Median microseconds for one rank's call, among {_IN_A_ROW} in a graph.\n"
            "It has this GPU alone, and gets from each peer what it sends to that peer."
        )
        return legend, ("time",)

    def cells(self) -> list[str]:
        return [f"{self.time_us:.2f}"]


class _MirrorImages(Exchange):
    """The ranks that rank 0 cannot tell from its mirror image."""

    def routing(self, rank: int) -> Any:
        return (super().routing(0) - rank * self.experts // self.ranks) % self.experts

    def origin(self, rank: int) -> int:
        return 0


def _mirrored_buffer(case: Exchange) -> Buffer:
    """Each peer's buffer lies so that its end of the link to rank 0 is rank 0's own end."""
    geometry = geometry_of(case.config, case.ranks)
    memory = cupy.empty(geometry.buffer_bytes, "uint8")
    peers = [memory.data.ptr + peer * geometry.link_bytes for peer in range(case.ranks)]
    current_gpu().synchronize("the benchmark")
    return Buffer._around(Endpoint(case.config, current_gpu(), 0, peers, memory, 1, nvshmem=True))


def _in_a_row(*steps: Callable[[], object]) -> Graph:
    with capture() as graph:
        for step in steps * _IN_A_ROW:
            step()
    return graph


def measure(mirrored: Mirrored) -> list[Latency]:
    case = _MirrorImages(**dataclasses.asdict(mirrored.exchange))
    work = Workload(case)
    with _mirrored_buffer(case) as buffer:
        got = work.dispatch_on(buffer, 0)
        y = fill_randomly(cupy.empty((*got.source.shape, case.hidden), "bfloat16"), 3)
        out, narrow = (buffer.combine(y, got.handle, quantize=one) for one in (None, "fp8"))
        steps: dict[str, Callable[[], object]] = {
            "dispatch": lambda: work.dispatch_on(buffer, 0, got),
            "combine": lambda: buffer.combine(y, got.handle, out=out),
            "FP8 combine": lambda: buffer.combine(y, got.handle, quantize="fp8", out=narrow),
        }
        before = [l2_flusher()] if mirrored.flushes_l2 else []
        graphs = [_in_a_row(*before, step) for step in steps.values()] + [*map(_in_a_row, before)]
        times = median_microseconds([one.launch for one in graphs], ROUNDS // 5)
        buffer.check()
    (baseline := Baseline(work, [y])).check(0, got, out)
    baseline.check(0, got, narrow, has_fp8_replies=True)
    flush = times.pop() if before else 0
    return [
        Latency(step, (time - flush) / _IN_A_ROW) for step, time in zip(steps, times, strict=True)
    ]
