"""The reference against the contract, said again one token at a time."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupy_ep import Config, reference
from tests import compare, samples

seeds = st.integers(0, 2**32)


@st.composite
def problems(draw):
    num_ranks = draw(st.integers(1, 5))
    num_experts = num_ranks + draw(st.integers(0, 12))
    top_k = draw(st.integers(1, min(num_experts, 6)))
    reduction = draw(st.sampled_from(["partial", "exact"]))
    config = Config(num_experts, top_k, 8, 9, dtype="float32", reduction=reduction)
    tokens = [draw(st.integers(0, 9)) for _ in range(num_ranks)]
    kind = draw(st.sampled_from(["uniform", "ragged", "bad", "first experts", "none"]))
    return config, samples.batch(np.random.default_rng(draw(seeds)), config, tokens, kind)


def experts_by_rank(config, batch):
    return np.array_split(np.arange(config.num_experts), len(batch.x))


def tokens_of(config, batch, experts):
    """Source, row, and the summed weight of each of `experts` that it chose, in order."""
    for rank, arrays in enumerate(zip(*batch[:3], strict=True)):
        for token, (row, ids, weights) in enumerate(zip(*arrays, strict=True)):
            if chosen := {e: weights[ids == e].sum() for e in experts if e in ids}:
                yield rank * config.max_tokens + token, row, chosen


@given(problems(), st.sampled_from([("expert", 1), ("expert", 4), ("batched", 1)]))
def test_an_experts_rows_are_its_tokens_by_source_and_token(problem, rows):
    (config, batch), (layout, alignment) = problem, rows
    results = batch.reference_dispatch(config, layout=layout, expert_alignment=alignment)
    for got, experts in zip(results, experts_by_rank(config, batch), strict=True):
        x, source, weights = got.x.reshape(-1, 8), got.source.ravel(), got.topk_weights.ravel()
        first = 0
        for local, expert in enumerate(experts):
            tokens = list(tokens_of(config, batch, [expert]))
            assert (got.offsets[local], got.counts[local]) == (first, len(tokens))
            for row, (origin, values, chosen) in enumerate(tokens, first):
                assert (source[row], x[row].tolist()) == (origin, values.tolist())
                assert weights[row] == pytest.approx(chosen[expert], rel=1e-6)
            padded = len(tokens) + -len(tokens) % alignment
            first += len(batch.x) * config.max_tokens if layout == "batched" else padded
        assert got.offsets[-1] == first
        assert got.num_rows == got.counts.sum() == np.count_nonzero(source >= 0)
        assert not x[source < 0].any()


@given(problems())
def test_the_rank_layout_has_each_token_once(problem):
    config, batch = problem
    results = batch.reference_dispatch(config, layout="rank")
    for got, experts in zip(results, experts_by_rank(config, batch), strict=True):
        tokens = list(tokens_of(config, batch, experts))
        assert got.num_rows == len(tokens)
        for row, (origin, values, chosen) in enumerate(tokens):
            assert (got.source[row], got.x[row].tolist()) == (origin, values.tolist())
            local = got.topk_idx[row] >= 0
            pairs = zip(
                experts[got.topk_idx[row, local]], got.topk_weights[row, local], strict=True
            )
            assert dict(pairs) == pytest.approx(chosen, rel=1e-6)
        assert (got.source[len(tokens) :] == -1).all()
        assert not got.topk_weights[got.topk_idx < 0].any()


@given(problems(), st.sampled_from(samples.LAYOUTS))
def test_a_round_trip_is_the_dense_layer(problem, layout):
    config, batch = problem
    results, y = batch.reference_dispatch(config, layout=layout), []
    for got, experts in zip(results, experts_by_rank(config, batch), strict=True):
        # Expert e multiplies by e + 1.
        if layout == "rank":
            factors = (got.topk_weights * (experts[got.topk_idx] + 1)).sum(axis=1)
        else:
            owners = np.searchsorted(got.offsets[1:-1], np.arange(got.source.size), "right")
            factors = (experts[owners] + 1).reshape(got.source.shape)
        y.append((np.where(got.source < 0, np.nan, factors)[..., None] * got.x).astype("float32"))
    out = reference.combine(config, y, [got.handle for got in results])
    for ours, x, ids, weights in zip(out, *batch[:3], strict=True):
        factors = np.where((ids >= 0) & (ids < config.num_experts), weights * (ids + 1), 0)
        np.testing.assert_allclose(ours, factors.sum(axis=1)[:, None] * x, rtol=1e-5)


@given(problems(), st.sampled_from(["expert", "rank"]), st.integers(0, 12))
def test_a_small_capacity_keeps_the_first_rows(problem, layout, capacity):
    config, batch = problem
    cut = batch.reference_dispatch(config, layout=layout, capacity=capacity)
    for got, whole in zip(cut, batch.reference_dispatch(config, layout=layout), strict=True):
        rows = min(capacity, whole.num_rows[0])
        assert (len(got.x), got.num_rows) == (capacity, rows)
        compare.same_bits(got.x[:rows], whole.x[:rows])


@given(problems(), st.sampled_from(samples.LAYOUTS))
def test_weights_that_come_home_are_each_choices_sum(problem, layout):
    config, batch = problem
    got = batch.reference_dispatch(config, layout=layout)
    out = reference.combine_weights(config, [g.topk_weights for g in got], [g.handle for g in got])
    for ours, ids, weights in zip(out, batch.topk_idx, batch.topk_weights, strict=True):
        summed = ((ids[:, :, None] == ids[:, None]) * weights[:, None]).sum(axis=2)
        np.testing.assert_allclose(ours, summed * ((ids >= 0) & (ids < config.num_experts)), 1e-6)


@given(problems(), st.integers(1, 5))
def test_the_layout_counts_a_token_once(problem, ranks_per_node):
    config, batch = problem
    ids, by_rank = batch.topk_idx[0], experts_by_rank(config, batch)
    nodes = range(0, len(by_rank), ranks_per_node)
    by_node = [np.concatenate(by_rank[first : first + ranks_per_node]) for first in nodes]
    got = reference.get_dispatch_layout(ids, config.num_experts, len(by_rank), ranks_per_node)
    for counts, groups in (
        (got.tokens_per_expert, range(config.num_experts)),
        (got.tokens_per_rank, by_rank),
        (got.tokens_per_node, by_node),
    ):
        assert counts.tolist() == [np.isin(ids, group).any(axis=1).sum() for group in groups]
    assert got.token_in_rank.T.tolist() == [np.isin(ids, e).any(axis=1).tolist() for e in by_rank]


@given(seeds, st.integers(1, 50), st.sampled_from(["float32", "power_of_two", "ue8m0"]))
def test_the_cast_is_within_half_a_step(seed, vectors, scale_format):
    rng = np.random.default_rng(seed)
    x = samples.values(rng, (3, 8 * vectors), "float32") * np.float32(10.0 ** rng.integers(-3, 30))
    error = abs(reference.dequantize(*reference.quantize(x, scale_format)) - x)
    # Three bits of mantissa; subnormals are 2^-9 of a scale apart.
    assert (error <= np.maximum(abs(x) / 15.99, abs(x).max() / 448 * 2**-9)).all()


def test_the_cast_of_known_values():
    x = np.zeros((3, 136), "bfloat16")
    x[1, :3], x[1, 128], x[2] = (896, -2, 35), 7, ml_dtypes.finfo("bfloat16").max
    fp8, scales = reference.quantize(x)
    assert fp8[1, [0, 1, 2, 128]].tolist() == [448, -1, 18, 448]
    np.testing.assert_allclose(scales[:2], [[1e-4 / 448] * 2, [2, 1 / 64]], rtol=1e-7)
    assert not fp8[0].any()
    assert np.isfinite(scales).all()
    assert reference.quantize(x, "ue8m0")[1][1].view(np.uint8).tolist() == [128, 121, 0, 0]
