"""A trained model's layer on its own hidden states, on four NVSHMEM processes."""

import json

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.cli import main
from tests.checkpoints import trained_layer
from tests.host.places import Recording, occupy_torch

pytestmark = pytest.mark.gpu

RANKS, BATCHES = 4, 2
PLACES = ("cupy_ep", "torch", "side stream")
WHOLE = "MoE"  # In place of a payload: one call, with its own router.


def load(torch, folder):
    """The tokens, their routing, and the experts' two matrices."""
    from safetensors.torch import load_file

    tensors = load_file(folder / "model.safetensors")
    router, gate_up, down = (
        tensors[f"model.layers.0.block_sparse_moe.{name}.weight"].cuda()
        for name in ("router.layer", "input_linear", "output_linear")
    )
    x = torch.from_numpy(np.load(folder / "x.npy").view("int16")).view(torch.bfloat16).cuda()
    top_k = json.loads((folder / "config.json").read_text())["num_experts_per_tok"]
    logits, ids = (x.float() @ router.float().T).topk(top_k)
    return x, ids, logits.softmax(1), gate_up, down


def dense(torch, x, ids, weights, gate_up, down):
    gate, up = torch.einsum("th,eih->tei", x.float(), gate_up.float()).chunk(2, dim=2)
    y = torch.einsum("tei,ehi->teh", torch.nn.functional.silu(gate) * up, down.float())
    by_expert = weights.new_zeros(y.shape[:2]).scatter(1, ids, weights)
    return torch.einsum("te,teh->th", by_expert, y)


def worst_errors(group, folder):
    """By place and payload: the largest of any token, relative to its output's norm."""
    import torch

    *tokens, gate_up, down = load(torch, folder)
    shares = zip(*(array.chunk(RANKS * BATCHES) for array in tokens), strict=True)
    batches = [*shares][group.rank :: RANKS]
    inputs = x, ids, _ = [torch.zeros_like(array) for array in batches[0]]
    errors = {}
    with ep.Buffer(group, ep.Config(len(down), ids.shape[1], x.shape[1], len(x))) as buffer:
        own = slice(buffer.local_experts.start, buffer.local_experts.stop)

        moe = ep.MoE.load(buffer, ep.Checkpoint(folder), 0)

        def layer(quantize):
            if quantize == WHOLE:
                return moe(x)
            got = buffer.dispatch(*inputs, quantize=quantize)
            y = ep.experts.swiglu(got, gate_up[own], down[own])
            return buffer.combine(y, got.handle)

        for place, quantize in [(place, q) for place in PLACES for q in (None, "fp8", WHOLE)]:
            stream, replay, worst = torch.cuda.current_stream(), None, []
            if place == "side stream":
                stream = torch.cuda.Stream()
            else:
                with Recording(place, torch) as replay:
                    out = layer(quantize)
            torch.cuda.synchronize()
            for batch in batches:
                with torch.cuda.stream(stream):
                    occupy_torch(torch, 5)
                    for target, source in zip(inputs, batch, strict=True):
                        target.copy_(source)
                    if replay:
                        replay()
                    else:
                        out = layer(quantize)
                    ours, wanted = (
                        torch.from_dlpack(out).float(),
                        dense(torch, *batch, gate_up, down),
                    )
                    worst.append(((ours - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item())
            errors[place, quantize] = float(np.max(worst))
        buffer.check()
    return errors


def test_it_equals_a_dense_float32_layer_in_any_graph_and_on_a_side_stream():
    by_rank = ep.spawn(worst_errors, RANKS, trained_layer())
    # Four roundings to bfloat16 of 2**-9 at most each; and one to FP8 of 2**-4, in both factors.
    for quantize, bound in ((None, 2**-7), (WHOLE, 2**-7), ("fp8", 2**-3)):
        for errors in by_rank:
            (error,) = {errors[place, quantize] for place in PLACES}
            print(f"quantize={quantize}: {error:.5f}")
            assert error < bound


def test_the_demo_runs_it(capsys):
    assert main(["demo", "--model", str(trained_layer()), "-n", "2"]) == 0
    assert "Every replay matches" in capsys.readouterr().out
