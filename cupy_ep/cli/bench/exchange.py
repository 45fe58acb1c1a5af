"""Checks and times a dispatch and a combine."""

import dataclasses
from typing import Any

import numpy as np

from ... import reference
from ...cluster import LocalCluster
from ...graph import capture
from ...plan.sizes import Geometry
from ...results import Dispatched
from ...runtime.dlpack import Fp8Array
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import Exchange
from .tools import ROUNDS, Figure, copy_floors, fill_randomly, random_bfloat16, require

_BASELINE_ROUNDS = 5


class Workload:
    """A case's inputs on the GPU, and where the reference puts each row."""

    def __init__(self, case: Exchange) -> None:
        self.case, self.geometry = case, Geometry.of(case.config, case.ranks)
        ranks = range(case.ranks)
        ids = [case.routing(rank) for rank in ranks]
        weights = [
            np.random.default_rng(rank).random(ids[rank].shape, np.float32) for rank in ranks
        ]
        self.topk_idx = [cupy.asarray(own) for own in ids]
        self.topk_weights = [cupy.asarray(own) for own in weights]

        # Rows do not depend on their width, so the reference runs on narrow ones.
        narrow = dataclasses.replace(case.config, hidden=8)
        tokens = [np.zeros((case.tokens, 8), "bfloat16")] * case.ranks
        self.options: dict[str, Any] = {"layout": case.layout}
        if case.layout == "expert":
            # The worst case would not fit on smaller GPUs.
            self.options["capacity"] = case.tokens * case.top_k * 5 // 4
        self.expected = reference.dispatch(narrow, tokens, ids, weights, **self.options)

        # All ranks' tokens as they must arrive: the rows, then any scales.
        self.arriving = self._make_tokens()

    def _make_tokens(self) -> list[Any]:
        case = self.case
        count = case.ranks * case.tokens
        x = random_bfloat16((count, case.hidden), 0)
        self.x = cupy.split(x, case.ranks)
        if case.payload == "bfloat16":
            return [x]
        if case.payload == "cast":
            self.options["quantize"] = "fp8"
            fp8, scales = reference.quantize(x.get())
            return [cupy.asarray(fp8.view(np.uint8)), cupy.asarray(scales)]
        fp8 = random_bfloat16((count, case.hidden // 2), 1).view("uint8")
        scales = random_bfloat16((count, self.geometry.scales_per_row), 2).astype("float32")
        self.x = [Fp8Array(own) for own in cupy.split(fp8, case.ranks)]
        self.options["scales"] = cupy.split(scales, case.ranks)
        return [fp8, scales]

    def dispatch(self, cluster: LocalCluster, out: Any = None) -> list[Dispatched]:
        return cluster.dispatch(self.x, self.topk_idx, self.topk_weights, out=out, **self.options)

    def expert_outputs(self, got: list[Dispatched]) -> list[Any]:
        y = [own.y for own in got]
        if not self.case.direct:
            y = [cupy.empty((*own.source.shape, self.case.hidden), "bfloat16") for own in got]
        return [fill_randomly(own, 3 + rank) for rank, own in enumerate(y)]

    def rows_of(self, rank: int) -> tuple[Any, Any]:
        """The rows that hold a token, and those tokens' numbers among all ranks'."""
        source = self.expected[rank].source.ravel()
        (rows,) = np.nonzero(source >= 0)
        home, token = np.divmod(source[rows], self.case.max_tokens)
        return rows, home * self.case.tokens + token


class Baseline:
    """Plain CuPy: a gather and a scatter-add, with the cast and all indices made beforehand."""

    def __init__(self, work: Workload, y: list[Any]) -> None:
        self._work, self._y = work, [own.reshape(-1, work.case.hidden) for own in y]
        self._indices, self._weights = [], []
        for rank, expected in enumerate(work.expected):
            rows, tokens = work.rows_of(rank)
            weights = (
                np.ones(len(rows))
                if expected.offsets is None
                else expected.topk_weights.ravel()[rows]
            )
            self._indices.append((cupy.asarray(rows), cupy.asarray(tokens)))
            self._weights.append(cupy.asarray(weights[:, None], "float32"))

    def gather(self, rank: int) -> list[Any]:
        return [array.view("uint32")[self._indices[rank][1]] for array in self._work.arriving]

    def dispatch(self) -> None:
        for rank in range(len(self._y)):
            self.gather(rank)

    def combine(self) -> Any:
        out = cupy.zeros((len(self._work.arriving[0]), self._work.case.hidden), "float32")
        for y, (rows, tokens), weights in zip(self._y, self._indices, self._weights, strict=True):
            cupy.add.at(out, tokens, y[rows].astype("float32") * weights)
        return out


def check(work: Workload, baseline: Baseline, got: list[Dispatched], out: list[Any]) -> None:
    for rank, (ours, expected) in enumerate(zip(got, work.expected, strict=True)):
        for field in ("counts", "offsets", "num_rows", "source", "topk_idx", "topk_weights"):
            if (wanted := getattr(expected, field)) is not None:
                require(
                    np.array_equal(getattr(ours, field).get(), wanted), f"rank {rank}'s {field}"
                )
        rows = cupy.asarray(work.rows_of(rank)[0])
        arrays = getattr(ours.x, "bytes", ours.x), ours.scales
        for array, wanted in zip(arrays, baseline.gather(rank), strict=False):
            words = array.reshape(-1, array.shape[-1]).view("uint32")
            require((words[rows] == wanted).all(), f"rank {rank}'s rows")
    wanted = baseline.combine()
    error = abs(cupy.concatenate(out).astype("float32") - wanted).max(axis=1)
    # Two roundings to bfloat16, of the ranks' sums and of the total.
    require((error <= 2**-6 * abs(wanted).max(axis=1)).all(), "the combined tokens")


def _count_bytes(work: Workload) -> tuple[list[int], list[int]]:
    """For dispatch and combine: the fewest through memory, and those that would cross a link."""
    case, geometry = work.case, work.geometry
    rows = crossings = 0
    for rank in range(case.ranks):
        tokens = work.rows_of(rank)[1]
        rows += len(tokens)
        crossings += int(np.count_nonzero(np.unique(tokens) // case.tokens != rank))
    sent = sum(array[0].nbytes for array in work.arriving)
    read = geometry.row_bytes if case.payload == "cast" else sent
    all_tokens, pairs = case.ranks * case.tokens, case.ranks * (case.ranks - 1)
    memory = [all_tokens * read + rows * sent, (rows + all_tokens) * geometry.row_bytes]
    ticket, header, flag = 8 * case.top_k + 4, 4 * (2 + geometry.most_local_experts), 8
    link = [
        crossings * (sent + ticket) + pairs * (header + flag),
        crossings * geometry.row_bytes + pairs * flag,
    ]
    return memory, link


def measure(case: Exchange) -> list[Figure]:
    work = Workload(case)
    with LocalCluster(case.config, case.ranks, schedule=case.schedule) as cluster:
        got = cluster.empty_dispatched(work.x, direct=case.direct, **work.options)
        y = work.expert_outputs(got)
        with capture() as dispatch:
            work.dispatch(cluster, got)
        with capture() as combine:
            out = cluster.combine(y, [own.handle for own in got])
        dispatch.launch()
        combine.launch()
        cluster.check()
        baseline = Baseline(work, y)
        check(work, baseline, got, out)
        times = median_microseconds([dispatch.launch, combine.launch], ROUNDS)
        cluster.check()
    memory, link = _count_bytes(work)
    plain = median_microseconds([baseline.dispatch, baseline.combine], _BASELINE_ROUNDS)
    columns = ("dispatch", "combine"), times, copy_floors(memory), memory, plain, link
    return list(map(Figure, *columns))
