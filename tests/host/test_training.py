"""Gradients, reproducible sums and the layout of large batches."""

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from tests import compare, samples

from .support import handles, small_config, to_gpu


def dense_layer(x, ids, weights, matrices, out_gradient):
    """With experts `tanh(x @ matrix)`, in float64: the output and the gradients of its inputs."""
    weights, chosen = weights * (ids >= 0), matrices[ids]
    y = np.tanh(np.einsum("th,tkhg->tkg", x, chosen))
    inner = weights[..., None] * out_gradient[:, None] * (1 - y**2)
    matrix_gradient = np.zeros_like(matrices)
    np.add.at(matrix_gradient, ids, np.einsum("th,tkg->tkhg", x, inner))
    return (
        np.einsum("tk,tkg->tg", weights, y),
        np.einsum("tkg,tkhg->th", inner, chosen),
        np.einsum("tkg,tg->tk", y, out_gradient) * (ids >= 0),
        matrix_gradient,
    )


def rows_by_expert(got):
    spans = zip(got.offsets.get(), got.counts.get(), strict=False)
    return [slice(first, first + count) for first, count in spans]


def experts_forward(got, matrices):
    x = got.x.get()
    y = np.full_like(x, np.nan)
    for rows, matrix in zip(rows_by_expert(got), matrices, strict=True):
        y[rows] = np.tanh(x[rows] @ matrix)
    return y


def experts_backward(got, matrices, y, out_gradient):
    """Per row and before its weight, which combine applies: the gradient of x."""
    x, weights, inner = got.x.get(), got.topk_weights.get(), out_gradient * (1 - y**2)
    x_gradient, matrix_gradient = np.full_like(x, np.nan), []
    for rows, matrix in zip(rows_by_expert(got), matrices, strict=True):
        x_gradient[rows] = inner[rows] @ matrix.T
        matrix_gradient.append(x[rows].T @ (weights[rows, None] * inner[rows]))
    return x_gradient, (y * out_gradient).sum(axis=1), np.stack(matrix_gradient)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Unused rows hold anything.
@pytest.mark.parametrize("reduction", ["partial", "exact"])
def test_a_layers_gradients_match_a_dense_float64_layer(reduction):
    rng = np.random.default_rng(0)
    config = ep.Config(11, 3, 32, 300, dtype="float32", reduction=reduction)
    batch = samples.batch(rng, config, [300, 0, 45, 128], "ragged")
    matrices = samples.values(rng, (11, 32, 32), "float32") / 6
    out_gradient = [samples.values(rng, x.shape, "float32") for x in batch.x]

    with ep.LocalCluster(config, 4) as cluster:
        local = [matrices[buffer.local_experts] for buffer in cluster.buffers]
        got = cluster.dispatch(*batch.map(to_gpu)[:3], expert_alignment=4)
        kept, y = handles(got), list(map(experts_forward, got, local))
        out = cluster.combine([*map(to_gpu, y)], kept)

        back = [own.x.get() for own in cluster.dispatch([*map(to_gpu, out_gradient)], handle=kept)]
        by_row, by_weight, by_matrix = zip(*map(experts_backward, got, local, y, back), strict=True)
        x_gradient = cluster.combine([*map(to_gpu, by_row)], kept)
        weight_gradient = cluster.combine_weights([*map(to_gpu, by_weight)], kept)
        cluster.check()

    x, ids, weights, gradient = map(np.concatenate, (*batch[:3], out_gradient))
    expected = dense_layer(x.astype("f8"), ids, weights, matrices.astype("f8"), gradient)
    ours = [[own.get() for own in arrays] for arrays in (out, x_gradient, weight_gradient)]
    for by_rank, wanted in zip((*ours, by_matrix), expected, strict=True):
        np.testing.assert_allclose(np.concatenate(by_rank), wanted, atol=1e-5 * abs(wanted).max())


def scaled_by_experts(config, x, ids, weights, num_ranks):
    """The tokens spread over the ranks, through experts that each multiply by a number."""
    with ep.LocalCluster(config, num_ranks) as cluster:
        inputs = ([*map(to_gpu, np.array_split(array, num_ranks))] for array in (x, ids, weights))
        got, y = cluster.dispatch(*inputs), []
        for own, buffer in zip(got, cluster.buffers, strict=True):
            rows = own.x.get()
            for span, expert in zip(rows_by_expert(own), buffer.local_experts, strict=True):
                rows[span] = rows[span].astype("float32") * np.float32(1 + expert / 7)
            y.append(to_gpu(rows))
        return np.concatenate([out.get() for out in cluster.combine(y, handles(got))])


@pytest.mark.gpu
def test_exact_sums_depend_on_neither_the_ranks_nor_the_batch():
    shape = {"num_experts": 32, "top_k": 8, "max_tokens": 320}
    exact, partial = small_config(**shape, reduction="exact"), small_config(**shape)
    tokens = samples.batch(np.random.default_rng(0), exact, [320]).of_rank(0)[:3]
    alone = scaled_by_experts(exact, *tokens, 1)
    for num_ranks in (2, 8):
        compare.same_bits(scaled_by_experts(exact, *tokens, num_ranks), alone)
    few = [array[::-9].copy() for array in tokens]
    compare.same_bits(scaled_by_experts(exact, *few, 8), alone[::-9].copy())
    # The tokens are such that the order of a sum shows.
    assert (scaled_by_experts(partial, *tokens, 8) != alone).any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tokens, num_experts, top_k, num_ranks, ranks_per_node, num_sms",
    [
        (0, 8, 2, 2, None, None),
        (4097, 256, 8, 8, None, None),
        (32768, 256, 8, 64, 8, 3),
        (1000, 4096, 32, 255, 7, None),
    ],
)
def test_layout_is_right_on_every_replay(
    tokens, num_experts, top_k, num_ranks, ranks_per_node, num_sms
):
    rng, config = np.random.default_rng(0), ep.Config(num_experts, top_k, 8, 1)
    ids = to_gpu(samples.routing(rng, config, tokens, "none"))
    with ep.capture() as graph:
        got = ep.get_dispatch_layout(ids, num_experts, num_ranks, ranks_per_node, num_sms=num_sms)
    for kind in ("bad", "uniform", "first experts"):
        ids.set(samples.routing(rng, config, tokens, kind))
        graph.launch()
        expected = reference.get_dispatch_layout(ids.get(), num_experts, num_ranks, ranks_per_node)
        for field, wanted in vars(expected).items():
            compare.same_bits(getattr(got, field).get(), wanted, field)
