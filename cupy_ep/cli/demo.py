"""Runs an expert-parallel MoE layer in one CUDA graph and checks it against a dense one."""

import argparse
import time
from typing import Any, NamedTuple

import numpy as np

from .. import reference
from ..buffer import Buffer
from ..config import Config, geometry_of
from ..errors import Error
from ..graph import capture
from ..group import Group
from ..launcher import spawn
from ..moe import arrays_and_recipe
from ..plan.builds import Builds
from ..plan.checks import check_integer
from ..plan.exchange import Planner, Sms
from ..plan.experts import EXPERT_ARRAYS
from ..plan.gemm import Hardware
from ..plan.moe import LAYER_ARRAYS, kernels_of_layer
from ..plan.plans import Description
from ..plan.replicas import table_of
from ..plan.sizes import MAX_RANKS, Geometry
from ..plan.tuning import Tuning
from ..runtime import compiler
from ..runtime.devices import count_gpus, why_no_gpu
from ..runtime.libraries import cupy
from .demo_model import TOKENS, Parts, SeededLayer, TrainedLayer, tokens
from .timing import median_microseconds

STEPS = 5
TIMED_REPLAYS = 20
RANKS_ON_ONE_GPU = 4
# Of a token's error over its norm. A rounding to bfloat16 adds about 0.002. In FP8 the order of a
# sum makes a few values round the other way, by 6% each.
TOLERANCE, FP8_TOLERANCE = 0.01, 0.03
# The order of a sum also decides between two experts whose scores all but tie.
MOST_TIES = 0.01
_H100 = Hardware.of(90, 132)


class Step(NamedTuple):
    out: Any
    topk_idx: Any
    topk_weights: Any
    microseconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--ranks",
        type=int,
        help=f"default: one for each GPU, or {RANKS_ON_ONE_GPU} that share the only one",
    )
    parser.add_argument(
        "--model",
        metavar="FOLDER_OR_HUB_NAME",
        help="run a layer of this checkpoint; default: one with random weights",
    )
    parser.add_argument("--layer", type=int, metavar="N", help="default: the first with experts")


def run(options: argparse.Namespace) -> int:
    no_gpu = why_no_gpu()
    gpus = 0 if no_gpu else count_gpus()
    num_ranks = gpus if gpus > 1 else RANKS_ON_ONE_GPU
    if options.ranks is not None:
        num_ranks = check_integer("-n", options.ranks, 1, MAX_RANKS)
    layer: SeededLayer | TrainedLayer = SeededLayer.for_ranks(num_ranks)
    if options.model is not None:
        layer = TrainedLayer.of(options.model, options.layer)
    elif options.layer is not None:
        raise ValueError("--layer needs --model")
    config = layer.config
    num_ranks = options.ranks or min(num_ranks, config.num_experts)
    geometry = geometry_of(config, num_ranks)
    print(
        f"{layer.name}: {config.num_experts} experts on {num_ranks} rank(s), "
        f"top-{config.top_k}, hidden {config.hidden}, {TOKENS} tokens a rank"
    )
    parts = layer.read(range(config.num_experts))
    if no_gpu:
        print(f"No GPU here, so no kernel will run ({no_gpu})")
        _compile_kernels(geometry, parts)
        print("Running the layer on the NumPy reference. Times are NumPy's, on the CPU.")
        by_step = [_step_in_numpy(config, geometry, parts, step) for step in range(STEPS)]
    else:
        print(
            f"Starting {num_ranks} NVSHMEM process(es) on {min(gpus, num_ranks)} GPU(s). Each "
            "captures router, dispatch, experts and combine\nin one graph, and replays it on new "
            "tokens. The first run also compiles the kernels.",
            flush=True,
        )
        by_step = [*map(list, zip(*spawn(_steps_in_a_graph, num_ranks, layer), strict=True))]
    return _report(config, parts, by_step, "The NumPy reference" if no_gpu else "Every replay")


def _steps_in_a_graph(group: Group, layer: SeededLayer | TrainedLayer) -> list[Step]:
    config = layer.config
    with Buffer(group, config) as buffer:
        moe, x = layer.load(buffer), cupy.empty((TOKENS, config.hidden), config.dtype)
        with capture() as graph:
            out = moe(x)

        steps = []
        for step in range(STEPS):
            x.set(tokens(config, group.rank, step))
            graph.launch()
            results = [array.get() for array in (out, *moe.router(x))]
            steps.append(Step(*results, *median_microseconds([graph.launch], TIMED_REPLAYS)))
        buffer.check()
        return steps


def _step_in_numpy(config: Config, geometry: Geometry, parts: Parts, step: int) -> list[Step]:
    (router, experts, shared), ranks = parts, range(geometry.num_ranks)
    x, start = [tokens(config, rank, step) for rank in ranks], time.perf_counter()
    arrays = {"bias": router.bias, "logit_bias": router.logit_bias}
    routed = [reference.route(own, router.weight, **router._rule._asdict(), **arrays) for own in x]
    ids, weights = zip(*routed, strict=True)
    quantize = None if experts.down_scales is None else "fp8"
    got, y = reference.dispatch(config, x, ids, weights, quantize=quantize), []
    for rank, local in enumerate(map(geometry.local_experts, ranks)):
        stacks = {name: getattr(experts, name) for name in EXPERT_ARRAYS}
        own = {
            name: one[local.start : local.stop] for name, one in stacks.items() if one is not None
        }
        y.append(reference.swiglu(got[rank], **own, limit=experts.limit))
    # With no routed expert, a layer's output is its shared expert's.
    bias = [
        reference.moe(own, router, experts, shared, topk_idx=np.full_like(ids[0], -1)) for own in x
    ]
    out = reference.combine(config, y, [own.handle for own in got], bias=bias)
    microseconds = 1e6 * (time.perf_counter() - start)
    return [Step(out[rank], *routed[rank], microseconds) for rank in ranks]


def _compile_kernels(geometry: Geometry, parts: Parts) -> None:
    slots = np.arange(geometry.num_experts)
    arrays, recipe = arrays_and_recipe(*parts, table_of(slots), np.zeros_like(slots))
    given = {
        name: Description(array.shape, array.dtype.name, array.itemsize)
        for name, array in zip(LAYER_ARRAYS, arrays, strict=True)
        if array is not None
    }
    planner = Planner(Builds(geometry, Tuning(), False), 0, 0, 0, 1, Sms(_H100.sms, _H100.sms))
    for kernel in kernels_of_layer(given, planner, _H100, recipe):
        size = len(compiler.build(kernel, 90).cubin)
        print(f"  NVRTC compiled {kernel.name} for sm_90: {size // 1024} KiB", flush=True)


def _report(config: Config, parts: Parts, by_step: list[list[Step]], subject: str) -> int:
    router, experts, _ = parts
    x = np.concatenate(
        [tokens(config, r, step) for step in range(STEPS) for r in range(len(by_step[0]))]
    )
    every = [one[:3] for step in by_step for one in step]
    out, ids, weights = map(np.concatenate, zip(*every, strict=True))
    arrays = {"bias": router.bias, "logit_bias": router.logit_bias}
    wanted_ids, wanted_weights = reference.route(
        x, router.weight, **router._rule._asdict(), **arrays
    )
    is_alike = (ids == wanted_ids) & np.isclose(weights, wanted_weights, rtol=1e-3)
    if np.mean(~is_alike.all(axis=1)) > MOST_TIES:
        raise Error("the router's experts or weights are not those of the dense computation")

    wanted = reference.moe(x, *parts, topk_idx=ids, topk_weights=weights).astype("float32")
    errors = np.linalg.norm(out.astype("float32") - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    print("\nstep   worst token's error   time per step")
    for number, (step, own) in enumerate(zip(by_step, np.split(errors, STEPS), strict=True), 1):
        print(f"{number:4}   {own.max():19.2%}   {max(one.microseconds for one in step):10,.0f} us")
    tolerance = TOLERANCE if experts.down_scales is None else FP8_TOLERANCE
    if not errors.max() <= tolerance:
        raise Error(f"the layer is more than {tolerance:.0%} off the dense computation")
    print(f"\n{subject} matches the dense single-rank computation within {tolerance:.0%}.")
    return 0
