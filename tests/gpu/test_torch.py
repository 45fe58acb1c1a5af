"""cupy_ep.torch against PyTorch's own gradients of a dense layer."""

from importlib.util import find_spec

import numpy as np
import pytest

import cupy_ep as ep
from tests import samples

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

TOKENS = [40, 0, 9]
CASES = [
    ("partial", {"expert_alignment": 4}),
    ("partial", {"layout": "rank", "sync": True}),
    ("exact", {"layout": "batched"}),
]


def gradients_of(layer, torch, inputs, out_gradient):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    out = layer(*inputs)
    return [out, *torch.autograd.grad(out, inputs, out_gradient)]


def compare_case(group, reduction, options):
    import torch

    import cupy_ep.torch

    config, rng = (
        ep.Config(7, 3, 32, 40, dtype="float32", reduction=reduction),
        np.random.default_rng(0),
    )
    batch = samples.batch(rng, config, TOKENS, "ragged")
    arrays = *map(np.concatenate, batch[:3]), samples.values(rng, (sum(TOKENS), 32), "f4")
    x, ids, weights, out_gradient = (torch.from_numpy(array).cuda() for array in arrays)
    matrices = torch.from_numpy(samples.values(rng, (7, 32, 32), "f4") / 6).cuda()
    mine = slice(sum(TOKENS[: group.rank]), sum(TOKENS[: group.rank + 1]))

    def dense(x, weights, matrices):
        y = torch.einsum("th,tkhg->tkg", x, matrices[ids]).tanh()
        return ((weights * (ids >= 0))[..., None] * y).sum(1)

    def spread(x, weights, matrices):
        got = cupy_ep.torch.dispatch(buffer, x, ids[mine], weights, **options)
        if got.offsets is None:
            y = torch.einsum("rh,rkhg->rkg", got.x, matrices[got.topk_idx.long()]).tanh()
            y = ((got.topk_weights * (got.topk_idx >= 0))[..., None] * y).sum(1)
        else:
            rows = got.x.reshape(-1, 32)
            numbers = torch.arange(len(rows), device=rows.device)[:, None]
            experts = (numbers >= got.offsets[1:-1]).sum(1)
            y = torch.einsum("rh,rhg->rg", rows, matrices[experts]).tanh()
        return cupy_ep.torch.combine(buffer, y, got)

    with ep.Buffer(group, config) as buffer:
        local = buffer.local_experts
        ours = gradients_of(
            spread, torch, (x[mine], weights[mine], matrices[local]), out_gradient[mine]
        )
        buffer.check()
    theirs = gradients_of(dense, torch, (x, weights, matrices), out_gradient)
    for got, wanted, part in zip(ours, theirs, (mine, mine, mine, local), strict=True):
        torch.testing.assert_close(got, wanted[part], rtol=1e-4, atol=1e-4)


def compare_cases(group):
    for case in CASES:
        compare_case(group, *case)


def test_gradients_match_a_dense_layer():
    ep.spawn(compare_cases, len(TOKENS))
