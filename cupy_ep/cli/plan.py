"""Calculates a cluster's memory, traffic and time floors, flat and forwarded. Needs no GPU."""

import argparse
import dataclasses
import json
import math
from typing import Any

import numpy as np

from ..config import Config, geometry_of
from ..plan.checks import check_integer
from ..plan.formats import CASTS, Payload
from ..plan.sizes import MAX_RANKS, MAX_TOKENS
from ..plan.traffic import Flows, Forecast
from .models import MODELS, Model

# Past so many router scores, ranks take turns with the routings that were drawn so far.
_MOST_SCORES = 1 << 26
_SCORES_AT_ONCE = 1 << 22

# Each figure of a step: its label, and how it is printed for one rank.
_LINES = {
    "put_bytes": ("MB over the network", 1e-6, ".2f"),
    "node_bytes": ("MB within the node", 1e-6, ".2f"),
    "puts": ("puts", 1, ".1f"),
    "signals": ("signals", 1, ".1f"),
    "puts_by_token": ("puts, were there one a token and expert", 1, ".1f"),
    "puts_by_expert": ("puts, were there one an expert", 1, ".1f"),
}
_COLUMNS = "{:<44}{:>12}{:>12}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        default="DeepSeek-V3",
        help=f"of {', '.join(MODELS)}; default: the first",
    )
    for field in Model._fields:
        add(f"--{field.replace('_', '-')}", type=int, metavar="N", help="in place of the model's")
    add("--tokens", type=int, default=128, metavar="N", help="on each rank; default: 128")
    add("--nodes", type=int, default=2, metavar="N", help="default: 2")
    add("--gpus", type=int, default=8, metavar="N", help="in each node; default: 8")
    rate: dict[str, Any] = {"type": float, "metavar": "GB/S"}
    add("--network-rate", default=50, help="a GPU's, each way; default: 50 (400 Gbit/s)", **rate)
    add("--node-rate", default=450, help="a GPU's, each way; default: 450 (NVLink 4)", **rate)
    add("--dispatch", choices=(*CASTS, "bfloat16"), default="fp8", help="default: fp8")
    add("--combine", choices=("fp8", "bfloat16"), default="bfloat16", help="default: bfloat16")
    add("--reduction", choices=("partial", "exact"), default="partial", help="default: partial")
    add("--max-buffer-bytes", type=int, metavar="N", help="a rank's; default: as in Config")
    add(
        "--json",
        metavar="FILE",
        help="also write the figures, as sums over all ranks, to this file",
    )


def run(options: argparse.Namespace) -> int:
    config, num_ranks = _read_cluster(options)
    ids = _draw_routing(config, num_ranks)
    ways = {
        name: _calculate(dataclasses.replace(config, forward=forward), ids, options)
        for name, forward in (("flat", False), ("forwarded", True))
    }
    if options.json:
        with open(options.json, "w") as file:
            json.dump(ways, file, indent=2)

    print(
        f"A calculation, not a measurement: {options.nodes} x {options.gpus} GPUs, "
        f"{config.max_tokens} tokens each, routed uniformly;\nhidden {config.hidden}, "
        f"top-{config.top_k} of {config.num_experts} experts, {options.dispatch} dispatch, "
        f"{config.reduction} {options.combine} combine.\n"
        "A floor is the busiest link at its full rate, "
        f"{options.network_rate:g} or {options.node_rate:g} GB/s, with no latency.\n"
    )
    print(_COLUMNS.format("For one rank, on average", *ways))
    mebibytes = [f"{way['buffer_bytes'] / 2**20:.0f}" for way in ways.values()]
    print(_COLUMNS.format("buffer MiB", *mebibytes))
    print(_COLUMNS.format("window, tokens", *(way["window"] for way in ways.values())))
    for step in ("dispatch", "combine"):
        figures = [way[step] for way in ways.values()]
        print(
            _COLUMNS.format(
                f"{step} floor, microseconds", *(f"{f['floor_us']:.1f}" for f in figures)
            )
        )
        for name, (label, scale, spec) in _LINES.items():
            cells = [format(own[name] * scale / num_ranks, spec) for own in figures]
            print(_COLUMNS.format(f"  {label}", *cells))
    return 0


def _read_cluster(options: argparse.Namespace) -> tuple[Config, int]:
    models = {name.lower(): model for name, model in MODELS.items()}
    if options.model.lower() not in models:
        raise ValueError(f"there is no model {options.model}; the models are {', '.join(MODELS)}")
    given = {name: getattr(options, name) for name in Model._fields}
    model = models[options.model.lower()]._replace(
        **{k: v for k, v in given.items() if v is not None}
    )
    for flag, rate in (
        ("--network-rate", options.network_rate),
        ("--node-rate", options.node_rate),
    ):
        if not 0 < rate < math.inf:
            raise ValueError(f"{flag} must be positive and finite, got {rate}")
    gpus = check_integer("--gpus", options.gpus, 1, MAX_RANKS)
    num_ranks = gpus * check_integer("--nodes", options.nodes, 1, MAX_RANKS)
    check_integer("--nodes times --gpus", num_ranks, 1, min(MAX_RANKS, max(1, model.experts)))
    tokens = check_integer("--tokens", options.tokens, 1, MAX_TOKENS)
    shape = model.experts, model.top_k, model.hidden, tokens
    chosen = {"reduction": options.reduction, "max_buffer_bytes": options.max_buffer_bytes}
    return Config(*shape, ranks_per_node=gpus, **chosen), num_ranks


def _draw_routing(config: Config, num_ranks: int) -> list[Any]:
    """The same experts as the benchmark's routing chooses."""
    tokens, experts = config.max_tokens, config.num_experts
    step, drawn = _SCORES_AT_ONCE // experts, []
    for rank in range(max(1, min(num_ranks, _MOST_SCORES // (tokens * experts)))):
        rng, parts = np.random.default_rng(rank), []
        for first in range(0, tokens, step):
            scores = rng.random((min(step, tokens - first), experts))
            parts.append(np.argpartition(scores, config.top_k - 1)[:, : config.top_k].copy())
        drawn.append(np.concatenate(parts))
    return [drawn[rank % len(drawn)] for rank in range(num_ranks)]


def _calculate(config: Config, ids: list[Any], options: argparse.Namespace) -> dict[str, Any]:
    geometry = geometry_of(config, len(ids))
    quantize = options.dispatch if options.dispatch in CASTS else None
    payload = Payload.choose(geometry, None, None, quantize, "float32")
    forecast = Forecast(geometry, payload, ids, options.combine == "fp8")

    def figures(flows: Flows) -> dict[str, float]:
        links = (flows.put_bytes, options.network_rate), (flows.node_bytes, options.node_rate)
        floor_ns = max(sent.sum(axis=way).max() / rate for sent, rate in links for way in (0, 1))
        sums = {name: int(getattr(flows, name).sum()) for name in _LINES}
        return {"floor_us": floor_ns / 1000, **sums}

    steps = {"dispatch": figures(forecast.dispatch), "combine": figures(forecast.combine)}
    return {"buffer_bytes": geometry.buffer_bytes, "window": geometry.window, **steps}
