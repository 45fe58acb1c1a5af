"""Runs an expert-parallel MoE layer in one CUDA graph and checks it against a dense one."""

import argparse
import time
from typing import Any, NamedTuple

import numpy as np

from .. import experts, reference
from ..buffer import Buffer
from ..config import Config
from ..errors import Error
from ..graph import capture
from ..group import Group
from ..launcher import spawn
from ..plan.builds import Builds, InPlace
from ..plan.checks import check_integer
from ..plan.experts import dequantize_kernel, matmul_kernel
from ..plan.formats import Payload
from ..plan.sizes import MAX_RANKS, Geometry
from ..plan.steps import in_one_launch
from ..plan.tuning import Tuning
from ..runtime import compiler
from ..runtime.devices import count_gpus, why_no_gpu
from ..runtime.libraries import cupy
from . import demo_model as model
from .timing import median_microseconds

STEPS = 5
TIMED_REPLAYS = 20
RANKS_ON_ONE_GPU = 4
# Of a token's error over its norm. Each of the layer's four bfloat16 roundings adds about 0.002.
TOLERANCE = 0.01


class Step(NamedTuple):
    out: Any
    microseconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--ranks",
        type=int,
        help=f"default: one for each GPU, or {RANKS_ON_ONE_GPU} that share the only one",
    )


def run(options: argparse.Namespace) -> int:
    no_gpu = why_no_gpu()
    gpus = 0 if no_gpu else count_gpus()
    default = gpus if gpus > 1 else RANKS_ON_ONE_GPU
    num_ranks = check_integer(
        "-n", default if options.ranks is None else options.ranks, 1, MAX_RANKS
    )
    config = model.config_for(num_ranks)
    print(
        f"MoE layer: {config.num_experts} SwiGLU experts on {num_ranks} rank(s), "
        f"top-{config.top_k}, hidden {config.hidden}, {model.TOKENS} tokens a rank, FP8 dispatch"
    )
    if no_gpu:
        print(f"No GPU here, so no kernel will run ({no_gpu})")
        _compile_kernels(config, num_ranks)
        print("Running the layer on the NumPy reference. Times are NumPy's, on the CPU.")
        by_rank = _layer_in_numpy(config, num_ranks)
    else:
        print(
            f"Starting {num_ranks} NVSHMEM process(es) on {min(gpus, num_ranks)} GPU(s). Each "
            "captures router, dispatch, experts and combine\nin one graph, and replays it on new "
            "tokens. The first run also compiles the kernels.",
            flush=True,
        )
        by_rank = spawn(_layer_in_a_graph, num_ranks, config)
    return _report(config, by_rank, "The NumPy reference" if no_gpu else "Every replay")


def _layer_in_a_graph(group: Group, config: Config) -> list[Step]:
    with Buffer(group, config) as buffer:
        router = cupy.asarray(model.router_weights(config))
        gate_up, down = map(cupy.asarray, model.expert_weights(buffer.local_experts))
        x = cupy.empty((model.TOKENS, config.hidden), config.dtype)

        with capture() as graph:
            topk_idx, topk_weights = model.route(cupy, x, router)
            got = buffer.dispatch(x, topk_idx, topk_weights, quantize="fp8")
            out = buffer.combine(experts.swiglu(got, gate_up, down), got.handle)

        steps = []
        for step in range(STEPS):
            x.set(model.tokens(group.rank, step))
            graph.launch()
            first_replay = out.get()
            steps.append(Step(first_replay, *median_microseconds([graph.launch], TIMED_REPLAYS)))
        buffer.check()
        return steps


def _layer_in_numpy(config: Config, num_ranks: int) -> list[list[Step]]:
    geometry, ranks = Geometry.of(config, num_ranks), range(num_ranks)
    router = model.router_weights(config)
    weights = [model.expert_weights(geometry.local_experts(rank)) for rank in ranks]
    by_rank: list[list[Step]] = [[] for _ in ranks]
    for step in range(STEPS):
        x = [model.tokens(rank, step) for rank in ranks]
        start = time.perf_counter()
        topk_idx, topk_weights = zip(*(model.route(np, own, router) for own in x), strict=True)
        got = reference.dispatch(config, x, topk_idx, topk_weights, quantize="fp8")
        y = [reference.swiglu(got[rank], *weights[rank]) for rank in ranks]
        out = reference.combine(config, y, [own.handle for own in got])
        for rank in ranks:
            by_rank[rank].append(Step(out[rank], 1e6 * (time.perf_counter() - start)))
    return by_rank


def _compile_kernels(config: Config, num_ranks: int) -> None:
    geometry = Geometry.of(config, num_ranks)
    builds, step = Builds(geometry, Tuning(), nvshmem=False), in_one_launch(forwards=False)
    payload = Payload.choose(geometry, None, None, "fp8", "float32")
    for kernel in (
        builds.dispatch(step, payload, InPlace()),
        dequantize_kernel(config.dtype, model.HIDDEN),
        matmul_kernel(config.dtype, model.HIDDEN, model.INTERMEDIATE, True),
        matmul_kernel(config.dtype, model.INTERMEDIATE, model.HIDDEN, False),
        builds.combine(step, sums_rows=True, row_for_each_expert=False),
    ):
        size = len(compiler.build(kernel, 90).cubin)
        print(f"  NVRTC compiled {kernel.name} for sm_90: {size // 1024} KiB", flush=True)


def _report(config: Config, by_rank: list[list[Step]], subject: str) -> int:
    ranks = range(len(by_rank))
    expected = model.dense(config, [model.tokens(r, step) for step in range(STEPS) for r in ranks])
    print("\nstep   worst token's error   time per step")
    errors = []
    for step, wanted in enumerate(np.split(expected, STEPS)):
        out = np.concatenate([by_rank[rank][step].out for rank in ranks]).astype("float32")
        errors.append(np.max(np.linalg.norm(out - wanted, axis=1) / np.linalg.norm(wanted, axis=1)))
        slowest = max(by_rank[rank][step].microseconds for rank in ranks)
        print(f"{step + 1:4}   {errors[-1]:19.2%}   {slowest:10,.0f} us")
    if not np.max(errors) <= TOLERANCE:
        raise Error(f"the layer is more than {TOLERANCE:.0%} off the dense computation")
    print(f"\n{subject} matches the dense single-rank computation within {TOLERANCE:.0%}.")
    return 0
