"""The ops from which the compilers' adapters are made, with no framework."""

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import ops, reference
from cupy_ep.plan.formats import ArraySpec
from cupy_ep.runtime.arrays import new_array
from tests import samples

from .support import small_config, to_gpu
from .test_moe import SHAPE, sample_layer, sample_tokens


def run(op, *arrays):
    """As XLA does: with all results made beforehand, and handed out in their order."""
    made = {name: new_array(ArraySpec(*spec)) for name, spec in op.results(*arrays).items()}
    waiting = [*made.values()]

    def allocator(shape, dtype):
        assert (waiting[0].shape, str(waiting[0].dtype)) == (shape, dtype)
        return waiting.pop(0)

    results = op.run(ops.Site(allocator), *arrays)
    assert not waiting
    assert all(array is made[name] for name, array in results.items())
    return results


def check_training_ops(buffer, layout, quantize):
    config, rng = buffer.config, np.random.default_rng(0)
    x, ids, weights, *_ = samples.batch(rng, config, [9], "ragged").of_rank(0)
    of_out = samples.values(rng, x.shape, config.dtype)
    op = ops.Dispatch.of(buffer, layout, None, None, quantize)
    got = run(op, *map(to_gpu, (x, ids, weights)))
    routing, source = op.routing(x, got["source"]), got["source"].get()
    row_weights = got["topk_weights"]

    def by_row(tokens):
        return np.where(source[..., None] < 0, 0, tokens[source].astype("float32"))

    arrived = reference.dequantize(*reference.quantize(x)).astype(x.dtype) if quantize else x
    np.testing.assert_array_equal(got["x"].get().astype("float32"), by_row(arrived))

    # What unused rows of y hold must reach no gradient.
    y = to_gpu(np.where(source[..., None] < 0, np.nan, by_row(x)).astype(x.dtype))
    for kept in (None, y):
        back = run(ops.CombineBackward(routing), to_gpu(of_out), kept, row_weights, got["handle"])
        wanted = (by_row(of_out) * row_weights.get()[..., None]).astype(x.dtype)
        np.testing.assert_array_equal(back["of_y"].get(), wanted)
    products = (by_row(of_out) * by_row(x)).sum(-1)
    np.testing.assert_allclose(back["of_weights"].get(), products, rtol=1e-4, atol=1e-4)

    home = run(ops.CombineWeights(routing), row_weights, got["handle"])["out"]
    out = run(ops.Combine(routing), y, to_gpu(2 * row_weights.get()), got["handle"])["out"]
    handle = routing.handle(buffer, got["handle"])
    assert ops.Routing.of(buffer, handle) == routing
    np.testing.assert_array_equal(home.get(), buffer.combine_weights(row_weights, handle).get())
    np.testing.assert_array_equal(out.get(), 2 * buffer.combine(y, handle).get())


@pytest.mark.parametrize(
    ("changes", "layout", "quantize"),
    [
        ({}, "expert", "fp8"),
        ({"dtype": "float32"}, "batched", "fp8"),
        ({"dtype": "float16"}, "expert", None),
        ({"reduction": "exact"}, "batched", None),
    ],
)
def test_the_exchange_and_its_backward_pass(changes, layout, quantize):
    with ep.LocalCluster(small_config(hidden=144, max_tokens=12, **changes), 1) as cluster:
        check_training_ops(cluster.buffers[0], layout, quantize)
        cluster.check()


def test_a_router_and_a_layer():
    config = small_config(**SHAPE)
    with ep.LocalCluster(config, 1) as cluster:
        moe = ep.MoE(cluster.buffers[0], *sample_layer(config))
        x = to_gpu(sample_tokens(config, 9, 0))
        for array_type in (type(x), np.ndarray):  # Weights as inputs, and left with their owner.
            op, weights = ops.Route.of(moe.router, array_type)
            for ours, wanted in zip(run(op, x, *weights).values(), moe.router(x), strict=True):
                np.testing.assert_array_equal(ours.get(), wanted.get())
            op, weights = ops.Layer.of(moe, array_type)
            out = run(op, x, None, None, None, *weights)["out"]
            np.testing.assert_array_equal(out.get(), moe(x).get())
        del moe
        with pytest.raises(ep.Error, match=r"uses MoE .*, which no longer exists"):
            run(op, x, None, None, None, *weights)
