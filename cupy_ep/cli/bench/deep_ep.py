"""Times `cupy_ep.deep_ep` on the host, and on the GPU beside the native calls that do the same."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from ... import deep_ep
from ...buffer import Buffer
from ...graph import capture
from ...group import Group
from ...launcher import spawn
from ...runtime.dlpack import Fp8Array
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import DeepEp, Exchange
from .tools import ROUNDS, random_bfloat16, random_fp8, require

_PAIRS_A_GRAPH = 10
# Few enough that the GPU's queue never makes the host wait.
_PAIRS_A_ROUND, _HOST_ROUNDS = 50, 20


class Comparison(NamedTuple):
    step: str
    host_us: float
    native_host_us: float
    time_us: float
    native_us: float

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            "Median microseconds of the slowest rank, for a dispatch and a combine: the host's in\n"
            "eager calls, on PyTorch's tensors if that is installed, and the GPU's in a graph."
        )
        return legend, ("host", "native", "GPU", "native")

    def cells(self) -> list[str]:
        return [f"{number:.1f}" for number in self[1:]]


class _Inputs(NamedTuple):
    x: Any
    fp8: Any
    scales: Any
    ids: Any
    weights: Any
    y: Any


# Makes a dispatch and a combine, and returns the first received row and the sums.
_Pair = Callable[[_Inputs], tuple[Any, Any]]


def measure(case: DeepEp) -> list[Comparison]:
    by_rank = spawn(_time_rank, case.exchange.ranks, case.exchange)
    return [
        Comparison(steps[0], *map(max, times))
        for steps, *times in (zip(*ranks, strict=True) for ranks in zip(*by_rank, strict=True))
    ]


def _time_rank(group: Group, case: Exchange) -> list[Comparison]:
    shape, figures = (case.tokens, case.hidden), []
    ids = cupy.asarray(case.routing(group.rank), "int64")
    x, fp8 = random_bfloat16(shape, 0), Fp8Array(random_fp8(shape, 1))
    scales = cupy.ones((case.tokens, case.hidden // 128), "float32")
    weights = random_bfloat16(ids.shape, 2).astype("float32")
    for step, rows, ours, native in (*_v1_pairs(group, case), *_v2_pairs(group, case)):
        inputs = _Inputs(x, fp8, scales, ids, weights, random_bfloat16((*rows, case.hidden), 3))
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True):
            times = _gpu_microseconds(step, ours, native, inputs)
        figures.append(Comparison(step, *_host_microseconds(ours, native, inputs), *times))
    return figures


def _v1_pairs(group: Group, case: Exchange) -> Iterator[tuple[str, tuple[int, ...], _Pair, _Pair]]:
    sizes = case.max_tokens, case.hidden, case.ranks, case.experts
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(*sizes)
    theirs = deep_ep.Buffer(group, 0, hint, low_latency_mode=True)
    own = Buffer(group, dataclasses.replace(case.config, reduction="exact"))
    options: dict[str, Any] = {"layout": "batched", "quantize": "fp8", "scale_order": "column"}

    def ours(given: _Inputs, hooks: bool = False) -> tuple[Any, Any]:
        (x, _), _, handle, _, hook = theirs.low_latency_dispatch(
            given.x, given.ids, case.max_tokens, case.experts, return_recv_hook=hooks
        )
        if hook:
            hook()
        out, _, hook = theirs.low_latency_combine(
            given.y, given.ids, given.weights, handle, return_recv_hook=hooks
        )
        if hook:
            hook()
        return x, out

    def whole(given: _Inputs) -> tuple[Any, Any]:
        got = own.dispatch(given.x, given.ids, **options)
        return got.x, own.combine(given.y, got.handle, topk_weights=given.weights)

    def split(given: _Inputs) -> tuple[Any, Any]:
        got = own.start_dispatch(given.x, given.ids, **options).wait()
        return got.x, own.start_combine(given.y, got.handle, topk_weights=given.weights).wait()

    rows = len(own.local_experts), case.ranks * case.max_tokens
    yield "V1 low-latency", rows, ours, whole
    yield "V1 with hooks", rows, lambda given: ours(given, hooks=True), split


def _v2_pairs(group: Group, case: Exchange) -> Iterator[tuple[str, tuple[int, ...], _Pair, _Pair]]:
    sizes = case.max_tokens, case.hidden, case.top_k
    theirs = deep_ep.ElasticBuffer(group, None, 0, *sizes, prefer_overlap_with_compute=False)
    own = Buffer(group, case.config)

    def pairs(layout: str) -> tuple[_Pair, _Pair]:
        def ours(given: _Inputs) -> tuple[Any, Any]:
            (x, _), _, _, handle, _ = theirs.dispatch(
                *((given.fp8, given.scales), given.ids, given.weights),
                num_experts=case.experts,
                do_cpu_sync=False,
                do_expand=layout == "expert",
            )
            return x, theirs.combine(given.y, handle)[0]

        def native(given: _Inputs) -> tuple[Any, Any]:
            tokens = given.fp8, given.ids, given.weights
            got = own.dispatch(*tokens, scales=given.scales, layout=layout)
            return got.x, own.combine(given.y, got.handle, weighted=False)

        return ours, native

    yield "V2", (case.ranks * case.max_tokens,), *pairs("rank")
    yield "V2 expanded", (case.ranks * case.max_tokens * case.top_k,), *pairs("expert")


def _gpu_microseconds(step: str, ours: _Pair, native: _Pair, inputs: _Inputs) -> list[float]:
    graphs, results = [], []
    for pair in (ours, native):
        with capture() as graph:
            for _ in range(_PAIRS_A_GRAPH):
                x, out = pair(inputs)
        graphs.append(graph.launch)
        results.append((x.bytes.reshape(-1, x.shape[-1])[0], out.view("uint16")))
    times = median_microseconds(graphs, ROUNDS)
    for name, got, wanted in zip(("rows", "sums"), *results, strict=True):
        require((got == wanted).all(), f"the {name} of {step}")
    return [microseconds / _PAIRS_A_GRAPH for microseconds in times]


def _host_microseconds(ours: _Pair, native: _Pair, inputs: _Inputs) -> list[float]:
    if find_spec("torch"):
        torch = import_module("torch")
        inputs = _Inputs(*(torch.from_dlpack(array).clone() for array in inputs))
    rounds = []
    for pair in (ours, native) * _HOST_ROUNDS:
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(_PAIRS_A_ROUND):
            pair(inputs)
        rounds.append(time.perf_counter() - start)
    return [1e6 * statistics.median(rounds[turn::2]) / _PAIRS_A_ROUND for turn in (0, 1)]
