"""Checks a dispatch and a combine between nodes, and reads what the kernels counted.

Nothing is timed: on one GPU a put is a copy by one warp, which says nothing about a network.
"""

from typing import NamedTuple

from ...cluster import LocalCluster
from ...plan.traffic import Flows, Forecast, Traffic
from .cases import Crossings
from .exchange import capture_steps
from .tools import require
from .workload import Baseline, Workload


class Counts(NamedTuple):
    """One line of the report, for all ranks together."""

    step: str
    puts: int
    signals: int
    put_bytes: int
    puts_by_token: int
    puts_by_expert: int

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            "What all ranks put, counted on the GPU and equal to the plan's figures.\n"
            "By token, by expert: the puts with one for each token and expert, or each expert."
        )
        return legend, ("puts", "signals", "MB", "by token", "by expert")

    def cells(self) -> list[str]:
        numbers = self.puts, self.signals, f"{self.put_bytes / 1e6:.2f}"
        return [*map(str, (*numbers, self.puts_by_token, self.puts_by_expert))]


def measure(crossings: Crossings) -> list[Counts]:
    case = crossings.exchange
    work = Workload(case)
    with LocalCluster(case.config, case.ranks, schedule=case.schedule) as cluster:
        dispatch, combine, got, y, out = capture_steps(work, cluster)
        totals = []
        for graph in (dispatch, combine):
            graph.launch()
            cluster.check()
            totals.append([buffer._endpoint.traffic() for buffer in cluster.buffers])
        Baseline(work, y).check_all(got, out)

    ids = [case.routing(rank) for rank in range(case.ranks)]
    forecast = Forecast(
        work.geometry, got[0].handle.facts.form.payload, ids, bool(case.combine_quantize)
    )
    combined = list(map(Traffic.since, totals[1], totals[0]))
    return [
        _counts("dispatch", totals[0], forecast.dispatch),
        _counts("combine", combined, forecast.combine),
    ]


def _counts(step: str, counted: list[Traffic], planned: Flows) -> Counts:
    for rank, traffic in enumerate(counted):
        expected = planned.traffic_of(rank)
        require(traffic == expected, f"rank {rank}'s {step} sent {traffic}, and not {expected}")
    puts, nbytes, signals = map(sum, zip(*counted, strict=True))
    others = int(planned.puts_by_token.sum()), int(planned.puts_by_expert.sum())
    return Counts(step, puts, signals, nbytes, *others)
