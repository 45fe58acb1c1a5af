"""The formats and the balancing on a trained model. With -s it prints the manual's figures."""

import dataclasses

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from tests.checkpoints import trained_layer

RANKS = 8


def layer_output(config, x, router, experts, dispatch, combine):
    ids, weights = reference.route(x, router.weight, router.top_k)
    scale = 448 * 6 / float(abs(x).max()) if dispatch == "nvfp4" else 1.0
    by_rank = (np.split(one, RANKS) for one in (x, ids, weights))
    results, y = reference.dispatch(config, *by_rank, quantize=dispatch, global_scale=scale), []
    for rank, got in enumerate(results):
        rows = reference.dequantize(got.x, got.scales, scale) if dispatch else got.x
        got = dataclasses.replace(got, x=rows.astype(config.dtype), scales=None)
        own = (np.split(one, RANKS)[rank] for one in (experts.gate_up, experts.down))
        y.append(reference.swiglu(got, *own))
    out = reference.combine(config, y, [got.handle for got in results], quantize=combine)
    return np.concatenate(out).astype("float32")


def test_the_error_that_each_format_adds():
    checkpoint = ep.Checkpoint(folder := trained_layer())
    x, (router, experts, _) = np.load(folder / "x.npy").view("bfloat16"), checkpoint.read(0)
    layer = checkpoint.config(max_tokens=len(x) // RANKS), x, router, experts
    plain = layer_output(*layer, None, None)
    # One rounding is off by 2**-4 at most in e4m3, and by a quarter in e2m1.
    for dispatch, combine, bound in (
        ("fp8", None, 2**-4),
        ("mxfp8", None, 2**-4),
        ("nvfp4", None, 2**-2),
        (None, "fp8", 2**-4),
        ("fp8", "fp8", 2**-4),
    ):
        errors = np.linalg.norm(layer_output(*layer, dispatch, combine) - plain, axis=1)
        errors /= np.linalg.norm(plain, axis=1)
        print(f"{dispatch=}, {combine=}: median {np.median(errors):.1%}, worst {errors.max():.1%}")
        assert 0 < np.median(errors) < bound


def load_of(ids):
    return np.bincount(ids.ravel(), minlength=32)


@pytest.mark.parametrize("ranks_per_node", [None, 4])
def test_spare_slots_even_out_every_layer(ranks_per_node):
    def skew(extra, planned_on, judged_on):
        options = {"extra": extra, "ranks_per_node": ranks_per_node}
        by_rank = ep.balance(load_of(planned_on), RANKS, **options).load_by_rank(load_of(judged_on))
        return by_rank.max() / by_rank.mean()

    layers = np.load(trained_layer() / "routing.npy")
    skews = {
        "in order": [skew(0, np.arange(32), ids) for ids in layers],
        "no spare slot": [skew(0, ids, ids) for ids in layers],
        "8 spare slots": [skew(8, ids, ids) for ids in layers],
        "8 spare slots, on later text": [skew(8, *np.split(ids, 2)) for ids in layers],
    }
    for name, values in skews.items():
        print(f"{name}: median {np.median(values):.2f}, worst {max(values):.2f}")
    assert max(skews["8 spare slots"]) <= 1.05
