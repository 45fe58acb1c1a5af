"""Hugging Face transformers' Qwen3-MoE block, with its experts spread over four ranks.

The weights are random, so nothing is downloaded. Each rank compares its output and its gradients
with those of the original block.
"""

import copy

import torch
from torch.nn.functional import linear
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import cupy_ep as ep
import cupy_ep.torch

RANKS, TOKENS = 4, 48
MODEL = Qwen3MoeConfig(
    hidden_size=256,
    moe_intermediate_size=128,
    num_experts=16,
    num_experts_per_tok=4,
    norm_topk_prob=True,
    experts_implementation="eager",
)


class ExpertsOnThisRank(torch.nn.Module):
    """Takes the place of a block's `experts`."""

    def __init__(self, experts, buffer):
        super().__init__()
        self.buffer, self.act_fn = buffer, experts.act_fn
        self.gate_up_proj = torch.nn.Parameter(experts.gate_up_proj[buffer.local_experts].detach())
        self.down_proj = torch.nn.Parameter(experts.down_proj[buffer.local_experts].detach())

    def forward(self, x, topk_idx, topk_weights):
        got = ep.torch.dispatch(self.buffer, x, topk_idx, topk_weights, sync=True)
        by_expert, y = got.x.split(got.counts.tolist()), []
        for rows, gate_up, down in zip(by_expert, self.gate_up_proj, self.down_proj, strict=True):
            gate, up = linear(rows, gate_up).chunk(2, dim=-1)
            y.append(linear(self.act_fn(gate) * up, down))
        return ep.torch.combine(self.buffer, torch.cat(y), got)


def forward_and_backward(block, x, out_gradient):
    x = x.clone().requires_grad_()
    out = block(x)
    out.backward(out_gradient)
    return out, x.grad


def compare(group):
    torch.manual_seed(0)
    whole = Qwen3MoeSparseMoeBlock(MODEL).cuda()
    for parameter in whole.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    x, out_gradient = torch.randn(2, RANKS, TOKENS, MODEL.hidden_size, device="cuda")
    mine = slice(group.rank, group.rank + 1)

    shape = MODEL.num_experts, MODEL.num_experts_per_tok, MODEL.hidden_size
    with ep.Buffer(group, ep.Config(*shape, max_tokens=TOKENS, dtype=torch.float32)) as buffer:
        spread = copy.deepcopy(whole)
        spread.experts = ExpertsOnThisRank(whole.experts, buffer)
        ours = [*forward_and_backward(spread, x[mine], out_gradient[mine]), spread.gate.weight.grad]
        buffer.check()

    # The router has seen only this rank's tokens, and the experts those of all ranks.
    theirs = [*forward_and_backward(whole, x[mine], out_gradient[mine]), whole.gate.weight.grad]
    whole.zero_grad()
    forward_and_backward(whole, x, out_gradient)
    for name in ("gate_up_proj", "down_proj"):
        ours.append(getattr(spread.experts, name).grad)
        theirs.append(getattr(whole.experts, name).grad[buffer.local_experts])
    errors = [
        ((a - b).abs().max() / b.abs().max()).item() for a, b in zip(ours, theirs, strict=True)
    ]
    assert all(error < 1e-5 for error in errors), errors
    return f"rank {group.rank}: the output and four gradients match, to {max(errors):.0e}"


if __name__ == "__main__":
    print(*ep.spawn(compare, RANKS), sep="\n")
