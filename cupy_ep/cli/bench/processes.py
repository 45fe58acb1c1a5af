"""Checks and times a round trip as users run it: over NVSHMEM, with a process for each rank."""

import os
from typing import Any, NamedTuple

from ...buffer import Buffer
from ...graph import capture
from ...group import Group
from ...launcher import spawn
from ...runtime.devices import count_gpus
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import Exchange, Processes
from .tools import REPEATS, ROUNDS
from .workload import Baseline, Workload


class RoundTrip(NamedTuple):
    step: str
    time_us: float
    gpus: int
    under_mps: bool

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            "Median microseconds of the slowest rank, for a dispatch and a combine in a graph.\n"
            "Ranks that share a GPU without MPS take turns, which says nothing about the kernels."
        )
        return legend, ("time", "GPUs", "MPS")

    def cells(self) -> list[str]:
        return [f"{self.time_us:.1f}", str(self.gpus), "yes" if self.under_mps else "no"]


def measure(processes: Processes) -> list[RoundTrip]:
    case = processes.exchange
    *by_step, under_mps = zip(*spawn(_time_rank, case.ranks, case), strict=True)
    where = min(case.ranks, count_gpus()), all(under_mps)
    return [RoundTrip(step, max(us), *where) for step, us in zip(REPEATS, by_step, strict=True)]


def _time_rank(group: Group, case: Exchange) -> list[Any]:
    with cupy.cuda.Stream(non_blocking=True):
        work, rank = Workload(case), group.rank
        y = work.expert_outputs()
        baseline, times = Baseline(work, y), []
        with Buffer(group, case.config) as buffer:
            got = buffer.empty_dispatched(**work.options)
            for repeats in REPEATS.values():
                with capture() as graph:
                    for _ in range(repeats):
                        work.dispatch_on(buffer, rank, got)
                        out = buffer.combine(y[rank], got.handle)
                times.append(median_microseconds([graph.launch], ROUNDS)[0] / repeats)
                buffer.check()
                baseline.check(rank, got, out)
    return [*times, "CUDA_MPS_PIPE_DIRECTORY" in os.environ]
