"""cupy_ep.torch: its gradients against a dense layer's, and its results as PyTorch's own."""

import dataclasses
from importlib.util import find_spec

import numpy as np
import pytest

import cupy_ep as ep
from tests import samples
from tests.host.places import Recording, occupy_torch
from tests.host.support import small_config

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


@pytest.fixture
def torch():
    import torch

    import cupy_ep.torch  # noqa: F401

    torch.manual_seed(0)
    return torch


@pytest.fixture
def alone():
    with ep.LocalCluster(small_config(dtype="float32"), 1) as cluster:
        yield cluster.buffers[0]


@pytest.fixture
def inputs(torch):
    """Tokens, ids and weights, in which sums are exact."""
    x = torch.randint(-8, 9, (64, 256)).to("cuda", torch.float32)
    return x, torch.tensor([[0, 7]] * 64).cuda(), torch.tensor([[1.0, 2.0]] * 64).cuda()


def test_a_result_may_be_read_late_on_a_stream_that_it_was_recorded_on(torch, alone, inputs):
    (x, ids, _), writer, reader = inputs, torch.cuda.Stream(), torch.cuda.Stream()
    batches, copies = [x + number for number in range(4)], []
    torch.cuda.synchronize()
    for batch in batches:
        with torch.cuda.stream(writer):
            got = ep.torch.dispatch(alone, batch, ids)
        reader.wait_stream(writer)
        with torch.cuda.stream(reader):
            occupy_torch(torch, 50)
            copies.append(got.x[:64].clone())
        got.x.record_stream(reader)
        tensors = got.x, got.counts, got.source, got.topk_weights, got.handle.array
        assert all(tensor.untyped_storage().resizable() for tensor in tensors)
        del got, tensors
    torch.cuda.synchronize()
    assert all(map(torch.equal, copies, batches))


def test_a_result_that_is_dropped_in_our_graph_is_not_given_to_others(torch, alone, inputs):
    with ep.capture() as graph:
        got = ep.torch.dispatch(alone, *inputs)
        out = ep.torch.combine(alone, got.x, got)
    shapes = [tensor.shape for tensor in (got.x, got.source, got.counts, got.handle.array)]
    del got
    strangers = [torch.full(shape, 7.0, device="cuda") for shape in shapes * 8]
    graph.launch()
    assert torch.equal(out, 3 * inputs[0])
    assert all((tensor == 7).all() for tensor in strangers)

    with ep.capture(), pytest.raises(ep.Error, match=r"use torch\.cuda\.graph"):
        ep.torch.dispatch(alone, *inputs[:2], inputs[2].view(torch.bfloat16)[:, :2])


def layer(buffer, x, ids, weights, change=lambda got: got):
    got = change(ep.torch.dispatch(buffer, x, ids, weights))
    return ep.torch.combine(buffer, got.x * got.x, got)


def test_forward_and_backward_in_one_graph(torch, alone, inputs):
    def step():
        x, weights = (tensor.clone().requires_grad_() for tensor in inputs[::2])
        out = layer(alone, x, inputs[1], weights)
        return out, *torch.autograd.grad(out.sum(), (x, weights))

    with Recording("torch", torch) as replay:
        out, of_x, of_weights = step()
    for _ in range(2):
        x = inputs[0].add_(1)
        replay()
        assert torch.equal(out, 3 * x * x)
        assert torch.equal(of_x, 6 * x)
        assert torch.equal(of_weights, (x * x).sum(1, keepdim=True).expand(-1, 2))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_weights_that_change_after_the_dispatch_count(torch, alone, inputs, in_place, mode):
    def double(got):
        if in_place:
            got.topk_weights.mul_(2)
            return got
        return dataclasses.replace(got, topk_weights=2 * got.topk_weights)

    x, ids, weights = inputs
    weights.requires_grad_()
    with getattr(torch, mode)():
        assert torch.equal(layer(alone, *inputs), 3 * x * x)
        out = layer(alone, x, ids, weights, double)
    assert torch.equal(out, 6 * x * x)
    if mode == "enable_grad":
        out.sum().backward()
        assert torch.equal(weights.grad[:, 0], 2 * (x * x).sum(1))


@pytest.mark.parametrize("first", [0, 1], ids=["x", "weights"])
def test_a_second_order_gradient_is_refused(torch, alone, inputs, first):
    leaves = [tensor.requires_grad_() for tensor in inputs[::2]]
    (gradient,) = torch.autograd.grad(layer(alone, *inputs).sum(), leaves[first], create_graph=True)
    with pytest.raises(ep.Error, match="no second-order gradients"):
        gradient.sum().backward()


def test_swiglu_refuses_weights_that_want_a_gradient(torch, inputs):
    gate_up, down = (
        torch.ones(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((8, 32, 256), (8, 256, 16))
    )
    with ep.LocalCluster(small_config(), 1) as cluster:
        got = cluster.buffers[0].dispatch(inputs[0].bfloat16(), inputs[1])
        with pytest.raises(ValueError, match="down must not require grad"):
            ep.experts.swiglu(got, gate_up, down.requires_grad_())
        with torch.no_grad():
            assert ep.experts.swiglu(got, gate_up, down).shape == got.x.shape
