"""Random inputs, and the shapes that users bring."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from cupy_ep import Experts, reference
from cupy_ep.cli.models import MODELS
from cupy_ep.config import geometry_of

LAYOUTS = ("expert", "batched", "rank")

MODEL_SHAPES = list(dict.fromkeys(MODELS.values()))


class Batch(NamedTuple):
    """A dispatch's arrays: each a list with an entry for every rank, or None."""

    x: Any
    topk_idx: Any
    topk_weights: Any = None
    scales: Any = None
    num_tokens: Any = None

    def map(self, function):
        return Batch(*(arrays and [function(array) for array in arrays] for arrays in self))

    def of_rank(self, rank):
        return Batch(*(arrays and arrays[rank] for arrays in self))

    def reference_dispatch(self, config, **options):
        live = self.num_tokens and [int(count[0]) for count in self.num_tokens]
        return reference.dispatch(config, *self[:3], scales=self.scales, num_tokens=live, **options)


def values(rng, shape, dtype):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def routing(rng, config, tokens, kind="uniform"):
    shape, experts = (tokens, config.top_k), config.num_experts
    if kind == "uniform":
        return np.argsort(rng.random((tokens, experts)), axis=1)[:, : config.top_k].copy()
    if kind == "first experts":
        return np.broadcast_to(np.arange(config.top_k), shape).copy()
    if kind == "none":
        return np.full(shape, -1)
    # Repeats and holes, from a few favourites and from all experts alike.
    favourites = rng.choice(rng.integers(0, experts, 3), shape)
    ids = np.where(rng.random(shape) < 0.4, favourites, rng.integers(0, experts, shape))
    unusable = {"ragged": [-1], "bad": [-1, -2, experts, -(2**31), 2**31 - 1]}[kind]
    return np.where(rng.random(shape) < 0.25, rng.choice(unusable, shape), ids)


def batch(
    rng, config, tokens, kind="uniform", *, ids="int64", weighted=True, given=None, live=False
):
    """`tokens` has each rank's count. `given` is the row and scale bytes of a packed format."""
    x = [values(rng, (count, config.hidden), config.dtype) for count in tokens]
    scales = None
    if given == "fp8":
        x, scales = map(list, zip(*map(reference.quantize, x), strict=True))
    elif given:
        x, scales = (
            [rng.integers(0, 256, (n, width), np.uint8) for n in tokens] for width in given
        )
    return Batch(
        x,
        [routing(rng, config, count, kind).astype(ids) for count in tokens],
        [rng.random((count, config.top_k), np.float32) for count in tokens] if weighted else None,
        scales,
        [rng.integers(0, count + 1, 1, np.int32) for count in tokens] if live else None,
    )


def expert_outputs(rng, config, got):
    """A `y` for a result of the reference, with NaN in every row that holds no token."""
    y = np.full((*got.source.shape, config.hidden), np.nan, config.dtype)
    y[got.source >= 0] = values(rng, (int(got.num_rows[0]), config.hidden), config.dtype)
    return y


def with_window(config, num_ranks, window):
    """The config with the `max_buffer_bytes` that gives its links so many slots."""
    geometry = dataclasses.replace(geometry_of(config, num_ranks), window=window)
    config = dataclasses.replace(config, max_buffer_bytes=geometry.buffer_bytes)
    assert geometry_of(config, num_ranks).window == window
    return config


def experts(rng, config, count, intermediate, *, is_fp8=False, has_bias=False, limit=None):
    """FP8 blocks differ in scale by up to eight times, so that a wrong scale shows."""
    arrays = {}
    shapes = {"gate_up": (2 * intermediate, config.hidden), "down": (config.hidden, intermediate)}
    for name, (rows, columns) in shapes.items():
        normal = rng.standard_normal((count, rows, columns), "float32")
        arrays[name] = (normal / columns**0.5).astype(config.dtype)
        if is_fp8:
            scales = 2 ** rng.uniform(-2, 1, (count, -(-rows // 128), -(-columns // 128)))
            arrays[name] = (32 * normal).astype("float8_e4m3fn")
            arrays[f"{name}_scales"] = (scales / 32 / columns**0.5).astype("float32")
        if has_bias:
            arrays[f"{name}_bias"] = rng.standard_normal((count, rows)).astype(config.dtype)
    return Experts(**arrays, limit=limit)


def on_grid(rng, shape, step, dtype):
    """Sums of their products are exact in any order, so the GPU and NumPy choose alike."""
    return (rng.integers(-7, 8, shape) * step).astype(dtype)
