import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.libraries import cupy
from tests import samples

from .support import part_to_gpu, to_gpu

DEEPSEEK = {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5, "bias": True}


def sample(rng, experts, hidden, top_k, dtype="bfloat16", **options):
    for name in ("bias", "logit_bias"):
        if options.get(name):
            options[name] = rng.uniform(-0.2, 0.2, experts).astype("float32")
    return {
        "weight": samples.on_grid(rng, (experts, hidden), 2**-5, dtype),
        "top_k": top_k,
    } | options


def assert_routes_as_the_reference(result, x, arguments):
    ids, weights = reference.route(x, **arguments)
    assert result[0].dtype == "int32"
    np.testing.assert_array_equal(result[0].get(), ids)
    np.testing.assert_allclose(result[1].get(), weights, rtol=1e-5)


@pytest.mark.parametrize(
    "shape, dtype, options",
    [
        ((256, 328, 8), "bfloat16", DEEPSEEK),
        ((70, 64, 32), "float16", {"dtype": "float16", "normalize": False}),
        ((60, 8, 3), "bfloat16", DEEPSEEK | {"num_groups": 5, "top_groups": 2}),
        ((40, 72, 4), "bfloat16", {"num_groups": 40, "top_groups": 5, "logit_bias": True}),
        # Groups that leave lanes empty, that fill no lane's vector, and of one expert.
        ((96, 8, 6), "bfloat16", DEEPSEEK | {"num_groups": 3, "top_groups": 2}),
        ((6, 8, 2), "bfloat16", {"num_groups": 2, "top_groups": 1}),
        ((132, 8, 5), "bfloat16", DEEPSEEK | {"num_groups": 33, "top_groups": 3}),
        ((12, 8, 3), "bfloat16", DEEPSEEK | {"num_groups": 12, "top_groups": 3}),
        ((1, 8, 1), "bfloat16", {}),
        ((9, 45, 2), "bfloat16", {}),
        ((33, 64, 2), "bfloat16", {"dtype": "float32"}),
        ((33, 64, 2), "float32", {"dtype": "float16", "scoring": "sigmoid"}),
    ],
)
def test_a_replay_routes_as_the_reference(gemm_path, shape, dtype, options):
    rng = np.random.default_rng(0)
    arguments = sample(rng, *shape, **options)
    router, x = part_to_gpu(ep.Router(**arguments)), cupy.empty((70, shape[1]), dtype)
    with ep.capture() as graph:
        result = router(x)
    for _ in range(2):
        tokens = samples.on_grid(rng, x.shape, 2**-3, dtype)
        tokens[0] = 0  # All its scores tie.
        x.set(tokens)
        graph.launch()
        assert_routes_as_the_reference(result, tokens, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(384, 7168, 8), (128, 2048, 8), (4096, 64, 32)])
def test_a_tokens_bits_do_not_depend_on_the_batch(gemm_path, shape):
    rng, (experts, hidden, top_k) = np.random.default_rng(0), shape
    weight = (rng.standard_normal((experts, hidden)) / hidden**0.5).astype("bfloat16")
    x = rng.standard_normal((1500, hidden)).astype("bfloat16")
    router = ep.Router(to_gpu(weight), top_k, num_groups=8, top_groups=4)
    whole = [array.get() for array in router(to_gpu(x))]
    for rows in (slice(1499, None), slice(77, 300)):
        for part, array in zip(router(to_gpu(x[rows])), whole, strict=True):
            np.testing.assert_array_equal(part.get(), array[rows])
    ids, weights = reference.route(x, weight, top_k, num_groups=8, top_groups=4)
    is_alike = (whole[0] == ids).all(axis=1)
    assert is_alike.mean() > 0.98  # The others have scores that all but tie.
    np.testing.assert_allclose(whole[1][is_alike], weights[is_alike], rtol=1e-4)


def test_many_tokens_take_large_tiles():
    rng = np.random.default_rng(0)
    arguments, x = sample(rng, 5, 8, 2), samples.on_grid(rng, (520, 8), 2**-3, "bfloat16")
    assert_routes_as_the_reference(part_to_gpu(ep.Router(**arguments))(to_gpu(x)), x, arguments)


@pytest.mark.parametrize("options", [{}, DEEPSEEK])
def test_a_token_that_is_not_finite_gets_valid_experts_and_spoils_no_other(options):
    rng = np.random.default_rng(0)
    arguments, x = sample(rng, 32, 64, 8, **options), samples.on_grid(rng, (4, 64), 1, "bfloat16")
    x[0, 3], x[1, 5] = np.nan, np.inf
    ids, weights = part_to_gpu(ep.Router(**arguments))(to_gpu(x))
    assert all(len(set(row) & set(range(32))) == 8 for row in ids.get().tolist())
    assert np.isnan(weights.get()[0]).all()
    assert_routes_as_the_reference((ids[2:], weights[2:]), x[2:], arguments)


def test_no_tokens_and_out():
    router = part_to_gpu(ep.Router(**sample(np.random.default_rng(0), 8, 16, 2)))
    assert [one.shape for one in router(cupy.empty((0, 16), "bfloat16"))] == [(0, 2)] * 2
    out = cupy.empty((3, 2), "int32"), cupy.empty((3, 2), "float32")
    ids, weights = router(to_gpu(np.zeros((3, 16), "bfloat16")), out=out)
    assert ids is out[0]
    assert (ids.get().tolist(), weights.get().tolist()) == ([[0, 1]] * 3, [[0.5, 0.5]] * 3)


def test_bad_arguments_are_named():
    weight, x = (to_gpu(np.zeros((rows, 16), "bfloat16")) for rows in (8, 3))
    for words, top_k, options in (
        ("top_k must be from 1 to 8", 9, {}),
        ("top_k must be from 1 to 2", 3, {"num_groups": 4}),
        ("num_groups must divide", 2, {"num_groups": 3}),
        ("top_groups must be from 1 to 2", 2, {"num_groups": 2, "top_groups": 3}),
        ("scoring must be", 2, {"scoring": "tanh"}),
        ("scale must be finite", 2, {"scale": np.inf}),
        (r"bias must have shape \[8\]", 2, {"bias": cupy.empty(7, "float32")}),
    ):
        with pytest.raises(ValueError, match=words):
            ep.Router(weight, top_k, **options)(x)
    with pytest.raises(ValueError, match=r"x must have shape \[any, 16\]"):
        ep.Router(weight, 2)(x[:, :8])
    with pytest.raises(TypeError, match="weight must be on the GPU"):
        ep.Router(weight.get(), 2)(x)
