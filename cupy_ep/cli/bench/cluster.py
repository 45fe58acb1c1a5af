"""Checks and times dispatch and combine on a launcher's own GPUs, as DeepEP's tables count them."""

import statistics
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ... import reference
from ...buffer import Buffer
from ...config import geometry_of
from ...graph import capture
from ...group import Group
from ...plan.sizes import Geometry, ceil_div
from ...results import Dispatched
from ...runtime.dlpack import Fp8Array
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import Exchange
from .tools import ROUNDS, random_bfloat16, require

DEFAULT_CASES = ("decode", "prefill")
# In DeepEP's large cases, a token's experts are on at most so many nodes.
_MOST_NODES_A_TOKEN = 4
_LOW_LATENCY_HEADER_BYTES = 16


class Transfer(NamedTuple):
    """One line of the report. Bytes are the ranks' mean."""

    step: str
    ranks: int
    time_us: float
    bottleneck: str
    counted_bytes: float
    link_bytes: float

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            "The slowest rank's median microseconds, and a rank's bandwidth.\n"
            "GB/s counts bytes as DeepEP's tables do; on link, only the rows that cross the link."
        )
        return legend, ("#EP", "latency", "GB/s", "on link", "link")

    def cells(self) -> list[str]:
        rates = [nbytes / self.time_us / 1e3 for nbytes in (self.counted_bytes, self.link_bytes)]
        return [str(self.ranks), *(f"{n:.1f}" for n in (self.time_us, *rates)), self.bottleneck]


def measure(group: Group, case: Exchange, ranks_per_node: int | None) -> list[Transfer]:
    """Collective."""
    experts = ceil_div(case.experts, group.size) * group.size
    case = replace(case, ranks=group.size, experts=experts, ranks_per_node=ranks_per_node)
    with Buffer(group, case.config) as buffer:
        geometry = geometry_of(buffer.config, group.size)
        ids = _routing(case, geometry, group.rank)
        times = _check_and_time(group, buffer, case, ids)
    own = [times, *_count_rows(case, geometry, group.rank, ids)]
    by_step, counted, crossing = zip(*group._ranks.gather("comparing times", own), strict=True)

    link = "RDMA" if geometry.nodes.has_network else "NVLink"
    if group._sharers > 1:
        link = "loopback"
    sent = geometry.row_bytes
    if case.payload != "bfloat16":
        sent = case.hidden + 4 * geometry.scales_per_row
    header = _LOW_LATENCY_HEADER_BYTES * (case.layout == "batched")
    rows, steps = statistics.mean(counted), []
    for step, (name, row_bytes) in enumerate((("dispatch", sent), ("combine", geometry.row_bytes))):
        counted_bytes = rows * (row_bytes + header * (name == "dispatch"))
        slowest, link_bytes = (
            max(own[step] for own in by_step),
            statistics.mean(crossing) * row_bytes,
        )
        steps.append(Transfer(name, group.size, slowest, link, counted_bytes, link_bytes))
    return steps


def _routing(case: Exchange, geometry: Geometry, rank: int) -> Any:
    spans = geometry.nodes.spans
    if case.layout == "batched" or case.skew or len(spans) <= _MOST_NODES_A_TOKEN:
        return case.routing(rank)
    rng = np.random.default_rng(rank)
    places = rng.random((case.tokens, len(spans))).argsort(axis=1)
    node_of = np.arange(case.experts) // geometry.most_local_experts // geometry.nodes.size
    scores = rng.random((case.tokens, case.experts)) + (places[:, node_of] >= _MOST_NODES_A_TOKEN)
    return np.ascontiguousarray(scores.argsort(axis=1)[:, : case.top_k])


def _count_rows(case: Exchange, geometry: Geometry, rank: int, ids: Any) -> tuple[int, int]:
    """The rows that DeepEP counts for this rank's tokens, and those that cross the slowest link."""
    ranks, size = ids // geometry.most_local_experts, geometry.nodes.size
    if not geometry.nodes.has_network:
        size = 1
    is_far = ranks // size != rank // size
    crossing = _distinct(np.where(is_far, ranks // size if geometry.forwards else ranks, -1))
    # Its low-latency mode counts a row for each expert, and its normal mode for each rank or node.
    return ids.size if case.layout == "batched" else _distinct(ranks // size), crossing


def _distinct(targets: Any) -> int:
    """Summed over the tokens, and without -1."""
    return int(np.count_nonzero(np.diff(np.sort(targets, axis=1), axis=1, prepend=-1)))


def _tokens(case: Exchange, rank: int) -> tuple[Any, dict[str, Any]]:
    """A rank's `x`, and the options that go with it."""
    if case.payload != "given":
        x = random_bfloat16((case.tokens, case.hidden), rank)
        return x, {"quantize": case.quantize}
    fp8 = random_bfloat16((case.tokens, case.hidden // 2), rank).view("uint8")
    scales = random_bfloat16((case.tokens, ceil_div(case.hidden, 128)), rank).astype("float32")
    return Fp8Array(fp8), {"scales": scales}


def _check_and_time(group: Group, buffer: Buffer, case: Exchange, ids: Any) -> list[float]:
    (x, options), topk_idx = _tokens(case, group.rank), cupy.asarray(ids)
    options["layout"] = case.layout
    if case.layout != "batched":
        # The worst case would not fit on many ranks.
        needed = int(buffer.dispatch(x, topk_idx, sync=True, **options).num_rows.get()[0])
        options["capacity"] = max(group._ranks.gather("sizing a result", needed))
    got = buffer.empty_dispatched(x, direct=case.direct, **options)
    y = got.y if case.direct else cupy.empty(got.x.shape, "bfloat16")
    with capture() as dispatch:
        buffer.dispatch(x, topk_idx, out=got, **options)
    with capture() as combine:
        out = buffer.combine(y, got.handle)

    dispatch.launch()
    buffer.check()
    with group._ranks.together("checking a dispatch"):
        _check_rows_and_answer(case, got, y)
    times = median_microseconds([dispatch.launch, combine.launch], ROUNDS)
    buffer.check()
    with group._ranks.together("checking a combine"):
        ranks = np.sort(ids // len(buffer.local_experts), axis=1)
        copies = np.count_nonzero(np.diff(ranks, prepend=-1), axis=1, keepdims=True)
        wanted = _answers(case, group.rank).get() * (
            copies if case.layout == "rank" else case.top_k
        )
        require(np.array_equal(out.get().astype("float32"), wanted), "the combined tokens")
    return times


def _answers(case: Exchange, rank: int) -> Any:
    """What every expert makes of that rank's tokens: small integers, whose sums are exact."""
    return random_bfloat16((case.tokens, case.hidden), rank, 4).astype("float32").round()


def _check_rows_and_answer(case: Exchange, got: Dispatched, y: Any) -> None:
    source, y = got.source.get().ravel(), y.reshape(-1, case.hidden)
    for rank in range(case.ranks):
        (rows,) = np.nonzero(source // case.max_tokens == rank)
        tokens, rows = cupy.asarray(source[rows] % case.max_tokens), cupy.asarray(rows)
        x, options = _tokens(case, rank)
        sent: Any = getattr(x, "bytes", x), options.get("scales")
        if case.quantize:
            fp8, scales = reference.quantize(x.get())
            sent = cupy.asarray(fp8.view("uint8")), cupy.asarray(scales)
        for ours, theirs in zip((getattr(got.x, "bytes", got.x), got.scales), sent, strict=True):
            if ours is not None:
                words = ours.reshape(-1, ours.shape[-1]).view("uint32")[rows]
                are_equal = words == theirs.view("uint32")[tokens]
                require(are_equal.get().all(), f"the rows from rank {rank}")
        y[rows] = _answers(case, rank)[tokens].astype("bfloat16")
