"""A Qwen3-MoE model of Hugging Face transformers, with its experts spread over two ranks.

The weights are random, so nothing is downloaded. The ranks' prompts and answers differ in length.
"""

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import cupy_ep as ep
import cupy_ep.transformers

MODEL = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=256,
    num_hidden_layers=2,
    moe_intermediate_size=128,
    num_experts=16,
    num_experts_per_tok=4,
    initializer_range=0.2,
)


def answer(group):
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(MODEL).cuda().eval()
    prompt = torch.arange(4 + 3 * group.rank, device="cuda")[None]
    wanted = model.generate(prompt, max_new_tokens=8 - 4 * group.rank)

    ep.transformers.shard(model, group, max_tokens=64)
    tokens = model.generate(prompt, max_new_tokens=8 - 4 * group.rank)
    assert tokens.equal(wanted)
    return f"rank {group.rank}, as the whole model: {tokens[0].tolist()}"


if __name__ == "__main__":
    print(*ep.spawn(answer, 2), sep="\n")
