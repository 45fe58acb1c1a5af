"""Checks and times a round trip as users run it: over NVSHMEM, with a process for each rank."""

import os
from typing import NamedTuple

from ...buffer import Buffer
from ...graph import capture
from ...group import Group
from ...launcher import spawn
from ...runtime.devices import count_gpus
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import Exchange, Processes
from .tools import ROUNDS
from .workload import Baseline, Workload


class RoundTrip(NamedTuple):
    step: str
    time_us: float
    gpus: int
    under_mps: bool

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            "Median microseconds of the slowest rank, for a dispatch and a combine in one graph.\n"
            "Ranks that share a GPU without MPS take turns, which says nothing about the kernels."
        )
        return legend, ("time", "GPUs", "MPS")

    def cells(self) -> list[str]:
        return [f"{self.time_us:.1f}", str(self.gpus), "yes" if self.under_mps else "no"]


def measure(processes: Processes) -> list[RoundTrip]:
    case = processes.exchange
    times, under_mps = zip(*spawn(_time_rank, case.ranks, case), strict=True)
    return [RoundTrip("both", max(times), min(case.ranks, count_gpus()), all(under_mps))]


def _time_rank(group: Group, case: Exchange) -> tuple[float, bool]:
    with cupy.cuda.Stream(non_blocking=True):
        work, rank = Workload(case), group.rank
        y = work.expert_outputs()
        with Buffer(group, case.config) as buffer:
            with capture() as graph:
                got = work.dispatch_on(buffer, rank)
                out = buffer.combine(y[rank], got.handle)
            (time,) = median_microseconds([graph.launch], 4 * ROUNDS)
            buffer.check()
        Baseline(work, y).check(rank, got, out)
    return time, "CUDA_MPS_PIPE_DIRECTORY" in os.environ
