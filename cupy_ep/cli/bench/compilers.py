"""Checks and times a step under each framework's compiler, beside the same step in a CUDA graph."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial, reduce
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from ...buffer import Buffer
from ...cluster import LocalCluster
from ...config import Config
from ...graph import capture
from ...moe import MoE
from ...router import Router
from ...runtime.libraries import cupy
from .cases import Compiled, Exchange
from .experts import random_experts
from .tools import random_bfloat16, require

_STEPS, _ROUNDS = 20, 10
# From tokens to tokens.
Step = Callable[[Any], Any]


class StepTime(NamedTuple):
    """One line of the report, in microseconds. A framework that is not installed has None."""

    step: str
    graph_us: float
    torch_compile_us: float | None = None
    reduce_overhead_us: float | None = None
    jax_jit_us: float | None = None

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            f"Wall-clock microseconds for a step on one rank, among {_STEPS} in a row.\n"
            'Compile and overhead: torch.compile, by default and with mode="reduce-overhead".'
        )
        return legend, ("CUDA graph", "compile", "overhead", "jax.jit")

    def cells(self) -> list[str]:
        return ["-" if number is None else f"{number:.1f}" for number in self[1:]]


def measure(case: Compiled) -> list[StepTime]:
    shape = case.layer
    config = Config(shape.experts, shape.top_k, shape.hidden, shape.tokens)
    x = random_bfloat16((shape.tokens, shape.hidden), 0)
    ids = cupy.asarray(
        Exchange(shape.tokens, experts=shape.experts, top_k=shape.top_k).routing(0), "int32"
    )
    router = Router(random_bfloat16((shape.experts, shape.hidden), 3), shape.top_k)
    with cupy.cuda.Stream.null, LocalCluster(config, 1) as cluster:
        (buffer,) = cluster.buffers
        cluster.check()  # The inputs were made on another stream.
        moe = MoE(buffer, router, random_experts(shape))
        layers: dict[str, Callable[[str], Step]]
        layers = {"exchanges": partial(_exchange, buffer, ids), "MoE layers": lambda _: moe}
        return [
            StepTime(f"{case.layers} {name}", **dict(_times(buffer, x, layer_in, case.layers)))
            for name, layer_in in layers.items()
        ]


def _exchange(buffer: Buffer, ids: Any, framework: str) -> Step:
    """A dispatch and a combine with nothing between them."""
    if framework == "cupy":

        def native(x: Any) -> Any:
            got = buffer.dispatch(x, ids, zero_unused=True)
            return buffer.combine(got.x, got.handle)

        return native
    adapter, own_ids = import_module(f"cupy_ep.{framework}"), _as_array_of(framework, ids)

    def adapted(x: Any) -> Any:
        got = adapter.dispatch(buffer, x, own_ids)
        return adapter.combine(buffer, got.x, got)

    return adapted


def _as_array_of(framework: str, array: Any) -> Any:
    return import_module({"jax": "jax.dlpack"}.get(framework, framework)).from_dlpack(array)


def _times(
    buffer: Buffer, x: Any, layer_in: Callable[[str], Step], layers: int
) -> Iterator[tuple[str, float]]:
    def step_in(framework: str) -> Step:
        layer = layer_in(framework)
        return lambda tokens: reduce(lambda rows, _: layer(rows), range(layers), tokens)

    def checked_time(framework: str, step: Step) -> float:
        run = partial(step, _as_array_of(framework, x))
        microseconds = _wall_time(buffer, run)
        require((cupy.from_dlpack(run()) == wanted).all(), f"the step in {framework}")
        return microseconds

    with capture() as graph:
        wanted = step_in("cupy")(x)
    yield "graph_us", _wall_time(buffer, graph.launch)
    if find_spec("torch"):
        torch = import_module("torch")
        for name, mode in (("torch_compile_us", None), ("reduce_overhead_us", "reduce-overhead")):
            compiled = torch.compile(step_in("torch"), fullgraph=True, mode=mode)
            with torch.no_grad():
                yield name, checked_time("torch", compiled)
    if find_spec("jax"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if (jax := import_module("jax")).default_backend() == "gpu":
            yield "jax_jit_us", checked_time("jax", jax.jit(step_in("jax")))


def _wall_time(buffer: Buffer, step: Callable[[], object]) -> float:
    """The median leaves out the first round, which compiles."""
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_STEPS):
            step()
        buffer.check()
        rounds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(rounds) / _STEPS
