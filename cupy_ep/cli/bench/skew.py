"""Checks and times each rank's share of a layer with skewed routing, before and after `balance`.

One GPU cannot time ranks side by side, so each in turn has it alone, for the tokens that reach it.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ... import reference
from ...cluster import LocalCluster
from ...config import Config
from ...experts import Experts
from ...graph import capture
from ...moe import MoE
from ...placement import Placement, balance
from ...router import Router
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import Skewed
from .experts import random_experts
from .tools import ROUNDS, random_bfloat16, require


class Busiest(NamedTuple):
    """One line of the report. Times are in microseconds."""

    step: str
    time_us: float
    mean_us: float
    load_over_mean: float

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            "Median microseconds for a rank's layer on the tokens that reach it, alone on this GPU."
            "\nLoad: the busiest rank's rows over the mean."
        )
        return legend, ("slowest", "mean", "load")

    def cells(self) -> list[str]:
        return [f"{self.time_us:.1f}", f"{self.mean_us:.1f}", f"{self.load_over_mean:.2f}"]


def measure(case: Skewed) -> list[Busiest]:
    layer, rng = case.layer, np.random.default_rng(0)
    tokens, slots = case.ranks * layer.tokens, (layer.experts + case.extra) // case.ranks
    scores = rng.exponential(size=(tokens, layer.experts)) / rng.lognormal(size=layer.experts)
    ids = np.argsort(scores, axis=1)[:, : layer.top_k].copy()
    load = np.bincount(ids.ravel(), minlength=layer.experts)
    placements = {
        "in order": Placement(np.arange(layer.experts), case.ranks),
        "balanced": balance(load, case.ranks, extra=case.extra),
    }
    routings = [own for one in placements.values() for own in _by_rank(one, ids)]

    x = random_bfloat16((tokens, layer.hidden), 0)
    router = Router(random_bfloat16((slots, layer.hidden), 3), layer.top_k)
    with LocalCluster(Config(slots, layer.top_k, layer.hidden, tokens), 1) as cluster:
        moe = MoE(
            cluster.buffers[0], router, random_experts(dataclasses.replace(layer, experts=slots))
        )
        graphs, out = [], cupy.empty(x.shape, x.dtype)
        for own in routings:
            inputs = x[: len(own)], cupy.asarray(own)
            with capture() as graph:
                moe(*inputs, out=out[: len(own)])
            graphs.append(graph.launch)
        times = np.reshape(median_microseconds(graphs, ROUNDS // 5), (-1, case.ranks))
        cluster.check()
        _check_first_token(moe, x, routings[-1], out)
    rows = np.reshape([np.count_nonzero(own >= 0) for own in routings], times.shape)
    skews = rows.max(axis=1) / rows.mean(axis=1)
    return [*map(Busiest, placements, times.max(axis=1), times.mean(axis=1), skews)]


def _by_rank(placement: Placement, ids: Any) -> list[Any]:
    """Each rank's own slots, from 0 up, for the tokens that have any."""
    slots = placement.assign(cupy.asarray(ids)).get()
    require((placement.experts[slots] == ids).all(), "the assigned slots")
    ranks, local = np.divmod(slots, len(placement.experts) // placement.num_ranks)
    routings = (np.where(ranks == rank, local, -1) for rank in range(placement.num_ranks))
    return [own[(own >= 0).any(axis=1)] for own in routings]


def _check_first_token(moe: MoE, x: Any, ids: Any, out: Any) -> None:
    arrays = {name: one.get() for name, one in vars(moe.experts).items() if one is not None}
    wanted = reference.moe(x[:1].get(), moe.router, Experts(**arrays), topk_idx=ids[:1])
    ours, wanted = out[:1].get().astype("float32"), wanted.astype("float32")
    require(np.linalg.norm(ours - wanted) <= 2**-5 * np.linalg.norm(wanted), "the layer's output")
