"""The demo's MoE layer: seeded weights and tokens, a router, and the dense computation."""

from typing import Any

import numpy as np

from .. import reference
from ..config import Config

HIDDEN, INTERMEDIATE, TOP_K, TOKENS = 1024, 512, 4, 64
FEWEST_EXPERTS = 32


def config_for(num_ranks: int) -> Config:
    return Config(max(FEWEST_EXPERTS, num_ranks), TOP_K, HIDDEN, TOKENS)


def _on_grid(seed: tuple[int, ...], shape: tuple[int, ...], step: float) -> Any:
    """On a coarse grid the router's sums are exact, so that host and GPU choose alike."""
    return np.random.default_rng(seed).integers(-31, 32, shape, np.int8) * np.float32(step)


def tokens(rank: int, step: int) -> Any:
    return _on_grid((0, rank, step), (TOKENS, HIDDEN), 2**-4).astype("bfloat16")


def router_weights(config: Config) -> Any:
    return _on_grid((1,), (config.num_experts, HIDDEN), 2**-9)


def expert_weights(experts: range) -> tuple[Any, Any]:
    gate_up = [_on_grid((2, e), (2 * INTERMEDIATE, HIDDEN), 2**-9) for e in experts]
    down = [_on_grid((3, e), (HIDDEN, INTERMEDIATE), 2**-9) for e in experts]
    return np.stack(gate_up).astype("bfloat16"), np.stack(down).astype("bfloat16")


def route(xp: Any, x: Any, router: Any) -> tuple[Any, Any]:
    """The top-k experts and their softmax weights. `xp` is NumPy or CuPy.

    There is no matrix product and no sort here, since CuPy can capture neither.
    """
    logits = (x.astype("float32")[:, None, :] * router).sum(axis=2)
    experts = xp.arange(len(router))
    ids, chosen = [], []
    for _ in range(TOP_K):
        ids.append(logits.argmax(axis=1)[:, None])
        chosen.append(logits.max(axis=1)[:, None])
        logits = xp.where(experts == ids[-1], -xp.inf, logits)
    scores = xp.exp(xp.concatenate(chosen, axis=1) - chosen[0])
    return xp.concatenate(ids, axis=1), scores / scores.sum(axis=1, keepdims=True)


def dense(config: Config, batches: list[Any]) -> Any:
    """The whole layer on one rank in float32, with no dispatch. Experts see the FP8 tokens."""
    router = router_weights(config)
    ids, weights = map(np.concatenate, zip(*(route(np, x, router) for x in batches), strict=True))
    x = reference.dequantize(*reference.quantize(np.concatenate(batches)))
    out = np.zeros_like(x)
    for expert in range(config.num_experts):
        gate_up, down = (w[0].astype("float32") for w in expert_weights(range(expert, expert + 1)))
        token, k = np.nonzero(ids == expert)
        gate, up = np.split(x[token] @ gate_up.T, 2, axis=1)
        out[token] += weights[token, k, None] * ((gate / (1 + np.exp(-gate)) * up) @ down.T)
    return out
