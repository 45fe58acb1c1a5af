"""Three layers with different routings, written once for PyTorch and JAX."""

from typing import Any, NamedTuple

import numpy as np

import cupy_ep as ep
from tests import samples

LAYERS, EXPERTS, TOP_K, HIDDEN = 3, 6, 2, 32


def config(**changes):
    options = {"max_tokens": 24, "dtype": "float32", "timeout": 240} | changes
    return ep.Config(EXPERTS, TOP_K, HIDDEN, **options)


class Problem(NamedTuple):
    """All but `x` and `out_gradient` have an entry for each layer."""

    x: Any
    weights: Any
    matrices: Any
    ids: Any
    out_gradient: Any

    @classmethod
    def draw(cls, tokens, seed=0):
        """For all ranks together, which have so many `tokens` each."""
        rng = np.random.default_rng(seed)
        kinds = "ragged", "uniform", "ragged"
        batches = [samples.batch(rng, config(), tokens, kind) for kind in kinds]
        ids, weights = (np.stack([np.concatenate(one[i]) for one in batches]) for i in (1, 2))
        x, out_gradient = rng.standard_normal((2, sum(tokens), HIDDEN), "float32")
        matrices = rng.standard_normal((LAYERS, EXPERTS, HIDDEN, HIDDEN), "float32") / 8
        return cls(x, weights, matrices, ids.astype("int32"), out_gradient)

    def of_rank(self, buffer, tokens, rank):
        own, local = slice(sum(tokens[:rank]), sum(tokens[: rank + 1])), buffer.local_experts
        parts = own, np.s_[:, own], np.s_[:, local.start : local.stop], np.s_[:, own], own
        return Problem(*(np.array(one[part]) for one, part in zip(self, parts, strict=True)))

    def solved(self):
        """In float64, with no exchange: the gradients of the first three, and last the output."""
        x, kept, scales = self.x.astype("float64"), [], self.weights * (self.ids >= 0)
        for scale, matrices, ids in zip(scales, self.matrices, self.ids, strict=True):
            y = np.tanh(np.einsum("th,tkhg->tkg", x, matrices[ids]))
            kept.append((x, y))
            x = x + (scale[..., None] * y).sum(1)
        of_x, of_weights, of_matrices = self.out_gradient, 0.0 * scales, 0.0 * self.matrices
        for layer, (before, y) in [*enumerate(kept)][::-1]:
            ids = self.ids[layer]
            of_weights[layer] = np.einsum("tg,tkg->tk", of_x, y) * (ids >= 0)
            inner = of_x[:, None] * scales[layer][..., None] * (1 - y * y)
            np.add.at(of_matrices[layer], ids, np.einsum("th,tkg->tkhg", before, inner))
            of_x = of_x + np.einsum("tkg,tkhg->th", inner, self.matrices[layer][ids])
        return Problem(of_x, of_weights, of_matrices, self.ids, x)

    def assert_is(self, out, gradients, tolerance=1e-4):
        """For one that is solved."""
        for ours, wanted in zip((*gradients, out), (*self[:3], self[4]), strict=True):
            np.testing.assert_allclose(ours, wanted, rtol=tolerance, atol=tolerance)


def experts(xp, got, matrices, numbers):
    """`numbers` counts the result's rows."""
    if got.offsets is None:
        y = xp.tanh(xp.einsum("rh,rkhg->rkg", got.x, matrices[got.topk_idx]))
        return ((got.topk_weights * (got.topk_idx >= 0))[..., None] * y).sum(1)
    owners = (numbers[:, None] >= got.offsets[1:-1]).sum(1)
    return xp.tanh(xp.einsum("rh,rhg->rg", got.x.reshape(-1, HIDDEN), matrices[owners]))


def calls_a_layer(buffer):
    """Forward a dispatch and a combine, before which an exact reduction brings the weights home.
    Backward one each for the gradients of y, of the weights and of x."""
    return 5 + (buffer.config.reduction == "exact")


def calls_so_far(buffer):
    """The exchanges that the GPU has run on it."""
    buffer.check()
    return buffer._endpoint.read_state().call
