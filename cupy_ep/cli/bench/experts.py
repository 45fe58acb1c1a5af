"""Checks and times the experts, the router and the whole layer on one rank, beside PyTorch."""

import dataclasses
import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ... import experts, reference
from ...cluster import LocalCluster
from ...config import Config
from ...graph import capture
from ...moe import MoE
from ...plan.sizes import SCALE_CHANNELS, ceil_div
from ...router import Router
from ...runtime.devices import current_gpu
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import Layer
from .tools import REPEATS, l2_flusher, random_bfloat16, random_fp8, require

# Under this load the GPU's clock falls, so the bursts are short, and ours and PyTorch's take turns.
_ROUNDS = 10
_CHECKED_TOKENS = 4


class Timing(NamedTuple):
    """One line of the report. Times are in microseconds."""

    step: str
    time_us: float
    torch_us: float | None = None

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            "Median microseconds on one rank, with the L2 cache emptied first unless in a row.\n"
            "PyTorch: its two grouped GEMMs with no activation between them, or its plain router."
        )
        return legend, ("time", "PyTorch", "ratio")

    def cells(self) -> list[str]:
        if self.torch_us is None:
            return [f"{self.time_us:.1f}", "-", "-"]
        return [
            f"{self.time_us:.1f}",
            f"{self.torch_us:.1f}",
            f"{self.time_us / self.torch_us:.2f}",
        ]


def measure(case: Layer) -> list[Timing]:
    x = random_bfloat16((case.tokens, case.hidden), 0)
    return _measure_router(case, x) if case.is_router else _measure_layer(case, x)


def _time(step: str, ours: Callable[[], object], theirs: Callable[[], object] | None) -> Timing:
    flush = l2_flusher()
    steps = [flush, ours, *([flush, theirs] if theirs else [])]
    return Timing(step, *median_microseconds(steps, _ROUNDS)[1::2])


def random_experts(case: Layer) -> experts.Experts:
    arrays: dict[str, Any] = {}
    shapes = {
        "gate_up": (2 * case.intermediate, case.hidden),
        "down": (case.hidden, case.intermediate),
    }
    for seed, (name, shape) in enumerate(shapes.items(), 1):
        limit = 2 / shape[1] ** 0.5
        if case.is_fp8:
            blocks = case.experts, *(ceil_div(extent, SCALE_CHANNELS) for extent in shape)
            scales = np.random.default_rng(seed).uniform(0.5, 1.5, blocks) * limit / 448
            arrays[f"{name}_scales"] = cupy.asarray(scales.astype("float32"))
            arrays[name] = random_fp8((case.experts, *shape), seed)
        else:
            arrays[name] = random_bfloat16((case.experts, *shape), seed, limit)
    return experts.Experts(**arrays)


def _measure_layer(case: Layer, x: Any) -> list[Timing]:
    weights, rng = random_experts(case), np.random.default_rng(0)
    ids = np.argsort(rng.random((case.tokens, case.experts)), axis=1)[:, : case.top_k].copy()
    routing = cupy.asarray(ids), cupy.asarray(rng.random(ids.shape, "float32"))
    router = Router(random_bfloat16((case.experts, case.hidden), 3), case.top_k)
    with LocalCluster(Config(case.experts, case.top_k, case.hidden, case.tokens), 1) as cluster:
        (buffer,) = cluster.buffers
        got = buffer.dispatch(x, *routing, quantize="fp8" if case.is_fp8 else None)
        moe = MoE(buffer, router, weights)
        with capture() as gemms:
            y = experts.swiglu(got, **vars(weights))
        with capture() as layer:
            out = moe(x, *routing)
        gemms.launch()
        layer.launch()
        # The same arithmetic on the same rows, however they were gathered.
        require((buffer.combine(y, got.handle) == out).all(), "the layer's output")
        _check_experts(got, weights, y)
        theirs = _grouped_gemms_in_torch(got, weights)
        timings = [_time("experts", gemms.launch, theirs), _time("layer", layer.launch, None)]
        buffer.check()
    return timings


def _check_experts(got: Any, weights: experts.Experts, y: Any) -> None:
    """NumPy is slow at this size, so it checks the last rows of the first and the last expert."""
    counts, offsets = got.counts.get(), got.offsets.get()
    for expert in np.nonzero(counts)[0][[0, -1]]:
        end = offsets[expert] + counts[expert]
        rows = slice(max(offsets[expert], end - _CHECKED_TOKENS), end)
        alone = dataclasses.replace(
            got,
            x=getattr(got.x, "bytes", got.x)[rows].get(),
            scales=None if got.scales is None else got.scales[rows].get(),
            counts=[rows.stop - rows.start],
            offsets=[0],
        )
        own = {k: v[expert, None].get() for k, v in vars(weights).items() if v is not None}
        wanted = reference.swiglu(alone, **own).astype("float32")
        error = np.linalg.norm(y[rows].get().astype("float32") - wanted, axis=1)
        bound = 2**-7 if got.scales is None else 2**-5
        require((error <= bound * np.linalg.norm(wanted, axis=1)).all(), f"expert {expert}'s rows")


def _measure_router(case: Layer, x: Any) -> list[Timing]:
    weight = random_bfloat16((case.experts, case.hidden), 3, 3 / case.hidden**0.5)
    options: dict[str, Any] = {}
    bias = np.random.default_rng(0).uniform(0, 0.1, case.experts).astype("float32")
    if case.groups > 1:
        options = {"scoring": "sigmoid", "num_groups": case.groups, "top_groups": case.groups // 2}
    router = Router(weight, case.top_k, bias=cupy.asarray(bias) if options else None, **options)
    with capture() as graph:
        ids, weights = router(x)
    graph.launch()
    wanted = reference.route(
        x.get(), weight.get(), case.top_k, bias=bias if options else None, **options
    )
    is_alike = (ids.get() == wanted[0]) & np.isclose(weights.get(), wanted[1], rtol=1e-3)
    # The order of a sum decides between two experts whose scores all but tie.
    require(is_alike.all(axis=1).mean() >= 0.99, "the router's choices")
    repeats = REPEATS["in a row"]
    with capture() as row:
        for _ in range(repeats):
            router(x, out=(ids, weights))
    (time,) = median_microseconds([row.launch], _ROUNDS)
    alone = _time("alone", graph.launch, _router_in_torch(router, x))
    return [alone, Timing("in a row", time / repeats)]


def _torch() -> Any:
    return find_spec("torch") and importlib.import_module("torch")


def _as_a_graph(torch: Any, work: Callable[[], object]) -> Callable[[], object]:
    """It replays on CuPy's current stream."""
    current_gpu().synchronize("the benchmark")
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    stream = torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)

    def replay(keeps_its_inputs: object = work) -> None:
        with torch.cuda.stream(stream):
            graph.replay()

    return replay


def _grouped_gemms_in_torch(got: Any, weights: experts.Experts) -> Callable[[], object] | None:
    torch = _torch()
    if not hasattr(torch, "_grouped_mm") or current_gpu().architecture != 90:
        return None
    x, ends = torch.from_dlpack(got.x), torch.from_dlpack(got.offsets[1:].copy())
    matrices = [torch.from_dlpack(one).view(x.dtype).mT for one in (weights.gate_up, weights.down)]
    inputs = x, x[:, : matrices[1].shape[1]].contiguous()
    if got.scales is None:
        return _as_a_graph(
            torch,
            lambda: [torch._grouped_mm(*pair, ends) for pair in zip(inputs, matrices, strict=True)],
        )
    # It has only a scale for each row, which is less work than one for each block.
    scales = [
        (
            x.new_ones(len(x), dtype=torch.float32),
            x.new_ones(len(one), one.shape[2], dtype=torch.float32),
        )
        for one in matrices
    ]
    operands = [*zip(inputs, matrices, scales, strict=True)]
    return _as_a_graph(
        torch,
        lambda: [
            torch._scaled_grouped_mm(a, b, *own, ends, out_dtype=torch.bfloat16)
            for a, b, own in operands
        ],
    )


def _router_in_torch(router: Router, tokens: Any) -> Callable[[], object] | None:
    if not (torch := _torch()):
        return None
    x, weight = torch.from_dlpack(tokens), torch.from_dlpack(router.weight)
    bias = None if router.bias is None else torch.from_dlpack(router.bias)

    def route() -> object:
        logits = (x @ weight.T).float()
        scores = choosing = logits.softmax(1) if bias is None else logits.sigmoid()
        if bias is not None:
            groups = (scores + bias).view(len(x), router.num_groups, -1)
            worst = (
                groups.topk(2)
                .values.sum(2)
                .topk(router.num_groups - router.top_groups, largest=False)
            )
            dropped = worst.indices[:, :, None].expand(-1, -1, groups.shape[2])
            choosing = groups.scatter(1, dropped, -torch.inf).flatten(1)
        ids = choosing.topk(router.top_k).indices
        chosen = scores.gather(1, ids)
        return ids, chosen / chosen.sum(1, keepdim=True)

    return _as_a_graph(torch, route)
