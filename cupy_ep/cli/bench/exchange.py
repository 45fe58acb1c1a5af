"""Checks and times a dispatch and a combine on a LocalCluster."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...cluster import LocalCluster
from ...graph import Graph, capture
from ...plan.builds import JUNCTION
from ...results import Dispatched
from ...runtime.devices import current_gpu
from ...runtime.libraries import cupy
from ...runtime.streams import forked
from ..timing import median_microseconds
from .cases import Exchange
from .tools import ROUNDS, Figure, copy_floors
from .workload import Baseline, Workload

_BASELINE_ROUNDS = 5


class Captured(NamedTuple):
    dispatch: Graph
    combine: Graph
    got: list[Dispatched]
    y: list[Any]
    out: list[Any]


def _side_by_side(cluster: LocalCluster, call: Callable[[int], object]) -> None:
    """Each rank's whole call on a stream of its own, with one fork and one join.

    A LocalCluster joins after the sends too, since CUDA need not run branches at the same time.
    """
    main, gpu, junction = (
        cupy.cuda.get_current_stream(),
        current_gpu(),
        JUNCTION.launch(1, unused=0),
    )
    gpu.launch(junction, main)
    with forked(main, cluster._side_streams) as branches:
        for rank, stream in enumerate(branches):
            with stream:
                call(rank)
    gpu.launch(junction, main)


def capture_steps(work: Workload, cluster: LocalCluster) -> Captured:
    case = work.case
    got = cluster.empty_dispatched(work.x, direct=case.direct, **work.options)
    y = work.expert_outputs(got)
    out = [cupy.empty((case.tokens, case.hidden), "bfloat16") for _ in got]
    handles, buffers = [own.handle for own in got], cluster.buffers
    with capture() as dispatch:
        if case.whole_calls:
            _side_by_side(cluster, lambda r: work.dispatch_on(buffers[r], r, got[r]))
        else:
            work.dispatch(cluster, got)
    with capture() as combine:
        how: dict[str, Any] = {"quantize": case.combine_quantize}
        if case.whole_calls:
            _side_by_side(
                cluster, lambda r: buffers[r].combine(y[r], handles[r], out=out[r], **how)
            )
        else:
            cluster.combine(y, handles, out=out, **how)
    return Captured(dispatch, combine, got, y, out)


def _count_bytes(work: Workload) -> tuple[list[int], list[int]]:
    """For dispatch and combine: the fewest through memory, and those that would cross a link."""
    case, geometry = work.case, work.geometry
    rows = crossings = 0
    for rank in range(case.ranks):
        tokens = work.rows_of(rank)[1]
        rows += len(tokens)
        crossings += int(np.count_nonzero(np.unique(tokens) // case.tokens != rank))
    sent = sum(array[0].nbytes for array in work.arriving)
    read = geometry.row_bytes if case.quantize else sent
    all_tokens, pairs = case.ranks * case.tokens, case.ranks * (case.ranks - 1)
    memory = [all_tokens * read + rows * sent, (rows + all_tokens) * geometry.row_bytes]
    metadata, header = 8 * case.top_k + 4, 4 * (2 + geometry.most_local_experts)
    credits = case.tokens if case.tokens > geometry.window else 0  # At most.
    words = 8 * (1 + case.tokens + credits)
    link = [
        crossings * (sent + metadata) + pairs * (header + words),
        crossings * geometry.row_bytes + pairs * (8 if case.direct else words),
    ]
    return memory, link


def measure(case: Exchange) -> list[Figure]:
    work = Workload(case)
    with LocalCluster(case.config, case.ranks, schedule=case.schedule) as cluster:
        dispatch, combine, got, y, out = capture_steps(work, cluster)
        dispatch.launch()
        combine.launch()
        cluster.check()
        baseline = Baseline(work, y)
        baseline.check_all(got, out)
        times = median_microseconds([dispatch.launch, combine.launch], ROUNDS)
        cluster.check()
    memory, link = _count_bytes(work)
    plain = median_microseconds([baseline.dispatch, baseline.combine], _BASELINE_ROUNDS)
    columns = ("dispatch", "combine"), times, copy_floors(memory), memory, plain, link
    return list(map(Figure, *columns))
