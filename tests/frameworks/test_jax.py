"""cupy_ep.jax, Router and MoE under JAX's transformations, and what the other calls do there."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from tests import compare
from tests.host.support import small_config
from tests.host.test_moe import SHAPE, sample_layer, sample_tokens
from tests.manual import run_snippet

from .layers import LAYERS, Problem, calls_a_layer, calls_so_far, config, experts

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

import cupy_ep.jax  # noqa: E402

pytestmark = pytest.mark.starts_jax

jax.config.update("jax_default_matmul_precision", "highest")


def layer(buffer, x, own, **options):
    ids, weights, matrices = own
    got = ep.jax.dispatch(buffer, x, ids, weights, **options)
    y = experts(jnp, got, matrices, jnp.arange(got.source.size))
    return x + ep.jax.combine(buffer, y, got), None


def with_gradients(layer):
    def loss(x, weights, matrices, ids, out_gradient):
        out, _ = jax.lax.scan(layer, x, (ids, weights, matrices))
        return (out * out_gradient).sum(), out

    return jax.grad(loss, (0, 1, 2), has_aux=True)


def check_step(step, buffer, tokens, rank=0, seed=0):
    whole = Problem.draw(tokens, seed)
    gradients, out = step(*map(jnp.asarray, whole.of_rank(buffer, tokens, rank)))
    whole.solved().of_rank(buffer, tokens, rank).assert_is(out, gradients)


def train(group):
    ways = [
        ({}, {}, [24, 7]),
        ({}, {"layout": "rank"}, [0, 9]),
        ({"reduction": "exact"}, {"layout": "batched"}, [9, 24]),
    ]
    for changes, options, tokens in ways:
        with ep.Buffer(group, config(**changes)) as buffer:
            step = jax.jit(with_gradients(partial(layer, buffer, **options)))
            for seed in range(2):
                check_step(step, buffer, tokens, group.rank, seed)
            assert calls_so_far(buffer) == 2 * calls_a_layer(buffer) * LAYERS


def test_three_layers_under_jit_grad_and_scan_equal_dense_ones(spawn):
    spawn(train, 2)


def train_with_checkpoints(group):
    with ep.Buffer(group, config()) as buffer:
        one = jax.checkpoint(partial(layer, buffer, expert_alignment=4, capacity=96))
        check_step(jax.jit(with_gradients(one)), buffer, [9, 24], group.rank)
        return calls_so_far(buffer)


def test_a_checkpoint_keeps_the_results_of_its_exchanges(spawn):
    assert spawn(train_with_checkpoints, 2) == [5 * LAYERS] * 2


def inputs(tokens=9):
    x, weights, _, ids, _ = map(jnp.asarray, Problem.draw([tokens]))
    return x, ids[1], weights[1]


def test_the_manuals_snippet(alone):
    x, ids, weights = inputs()
    given = {"x": x, "topk_idx": ids, "topk_weights": weights, "experts": lambda rows, _: 3 * rows}
    names = run_snippet("compilers.md", **given, ep=ep, jax=jax, buffer=alone)
    np.testing.assert_allclose(names["of_x"], 3 * weights.sum(1, keepdims=True) + 0 * x, rtol=1e-5)
    np.testing.assert_allclose(names["of_weights"][:, 0], 3 * x.sum(1), atol=1e-4)


def crossed_calls(group):
    """Only the order of the program says which of two dispatches is first."""

    def step(x, ids):
        ep.jax.dispatch(buffer, 5 * x, ids)  # Nothing here needs it, but the peer makes it.
        late, early = (ep.jax.dispatch(buffer, one, ids) for one in (jnp.log(jnp.exp(x + 1)), x))
        return [ep.jax.combine(buffer, got.x, got) for got in (early, late)]

    with ep.Buffer(group, config()) as buffer:
        x, ids, _ = inputs()
        sums = (step if group.rank else jax.jit(step))(x, ids)
        assert calls_so_far(buffer) == 5
    np.testing.assert_allclose(sums, [2 * x, 2 * (x + 1)], atol=1e-5)


def test_calls_are_neither_dropped_nor_reordered(spawn):
    spawn(crossed_calls, 2)


def test_calls_between_slices_are_made_once(alone):
    @jax.jit
    def step(rows, ids):
        def echo(number, rows):
            got = ep.jax.dispatch(alone, rows[number], ids)
            return rows.at[number].set(ep.jax.combine(alone, got.x, got))

        return jax.lax.fori_loop(1, 3, echo, echo(0, rows))

    x, ids, _ = inputs(16)
    rows = jnp.stack([x, -x, 3 * x])
    np.testing.assert_array_equal(step(rows, ids), 2 * rows)
    assert calls_so_far(alone) == 6


def test_a_native_call_follows_the_jitted_ones_before_it(alone):
    @jax.jit
    def late(x, ids):
        slow = jax.lax.fori_loop(0, 20_000, lambda _, one: jnp.sin(one), x)
        return ep.jax.dispatch(alone, slow, ids)

    for number in (1, 2):
        late(*inputs()[:2])
        assert calls_so_far(alone) == number


def test_a_result_passes_between_jitted_functions(alone):
    x, ids, weights = inputs()
    got = jax.jit(partial(ep.jax.dispatch, alone))(x, ids, weights)
    out = jax.jit(lambda got: ep.jax.combine(alone, 3 * got.x, got))(got)
    np.testing.assert_allclose(out, 3 * x * weights.sum(1, keepdims=True), atol=1e-5)


def test_weights_that_change_after_the_dispatch_count(alone):
    def total(weights):
        got = ep.jax.dispatch(alone, x, ids, weights)
        got = dataclasses.replace(got, topk_weights=2 * got.topk_weights)
        return ep.jax.combine(alone, jnp.where(got.source[:, None] < 0, jnp.nan, got.x), got).sum()

    x, ids, weights = inputs()
    value, gradient = jax.jit(jax.value_and_grad(total))(weights)
    np.testing.assert_allclose(value, 2 * (x.sum(1) * weights.sum(1)).sum(), rtol=1e-4)
    np.testing.assert_allclose(gradient, 2 * x.sum(1, keepdims=True).repeat(2, 1), atol=1e-4)


def test_only_gradients_that_are_needed_are_exchanged(alone):
    def total(factor):
        got = ep.jax.dispatch(alone, x, ids, weights)
        return ep.jax.combine(alone, got.x * factor, got).sum()

    x, ids, weights = inputs()
    gradient = jax.jit(jax.grad(total))(1.0)
    np.testing.assert_allclose(gradient, (x.sum(1) * weights.sum(1)).sum(), rtol=1e-4)
    assert calls_so_far(alone) == 3


def test_what_cannot_work_is_refused(alone):
    def echo(x):
        got = ep.jax.dispatch(alone, x, ids)
        return ep.jax.combine(alone, got.x**2, got).sum()

    x, ids, _ = inputs()
    with pytest.raises(ep.Error, match="cannot be under vmap"):
        jax.vmap(echo)(jnp.stack([x, x]))
    with pytest.raises(ep.Error, match="none of the second order"):
        jax.grad(lambda x: jax.grad(echo)(x).sum())(x)
    with pytest.raises(TypeError, match="x must be a JAX array"):
        echo(None)
    with pytest.raises(ValueError, match="x must have"):
        jax.jit(echo)(x[:, :8])
    with pytest.raises(TypeError, match=r"got a tracer.*cupy_ep\.jax"):
        jax.jit(alone.dispatch)(x, ids)
    assert calls_so_far(alone) == 0


def test_shard_map_over_one_device_is_a_plain_call(alone):
    def echo(x, ids):
        got = ep.jax.dispatch(alone, x, ids)
        return ep.jax.combine(alone, got.x, got)

    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], ("ranks",)), jax.P("ranks")
    x, ids, _ = inputs()
    mapped = jax.shard_map(echo, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    np.testing.assert_array_equal(jax.jit(mapped)(x, ids), 2 * x)


def as_jax(part):
    own = {k: jnp.asarray(v) for k, v in vars(part).items() if isinstance(v, np.ndarray)}
    return dataclasses.replace(part, **own)


def infer(group):
    shape = small_config(**SHAPE, timeout=240)
    first, second = sample_layer(shape), sample_layer(shape, shared={}, seed=1)
    with ep.Buffer(group, shape) as buffer:
        ours, theirs = ep.MoE(buffer, *first), ep.MoE(buffer, *map(as_jax, second))

        @jax.jit
        def step(x, weight):
            return ours(x, *ep.Router(weight, shape.top_k)(x)), theirs(-x), ours.router(x)[0]

        for seed, tokens in enumerate((40, 9, 9)):
            x = sample_tokens(shape, tokens - group.rank, seed + 9 * group.rank)
            mixed, plain, ids = map(np.asarray, step(x, second[0].weight))
            theirs_ids, weights = reference.route(x, second[0].weight, shape.top_k)
            wanted = reference.moe(x, *first, topk_idx=theirs_ids, topk_weights=weights)
            compare.rows_are_near(mixed, wanted)
            compare.rows_are_near(plain, reference.moe(-x, *second))
            np.testing.assert_array_equal(ids, reference.route(x, first[0].weight, shape.top_k)[0])
        with pytest.raises(ep.Error, match="Router and MoE have no gradients"):
            jax.grad(lambda x: ours(x).sum())(jnp.asarray(x))
        buffer.check()


def test_routers_and_layers_under_jit(spawn):
    spawn(infer, 2)
