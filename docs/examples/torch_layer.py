"""Trains the experts of an MoE layer under torch.compile, on two ranks."""

import torch

import cupy_ep as ep
import cupy_ep.torch

EXPERTS, TOP_K, HIDDEN, TOKENS = 8, 2, 256, 32


def train(group):
    @torch.compile(fullgraph=True)
    def loss(matrices, x, router):
        logits, ids = (x @ router).topk(TOP_K)
        # In the batched layout every expert has equally many rows, so one product serves all.
        got = ep.torch.dispatch(buffer, x, ids, logits.softmax(1), layout="batched")
        return (ep.torch.combine(buffer, got.x @ matrices, got) - x).square().sum()

    torch.manual_seed(0)
    router = torch.randn(HIDDEN, EXPERTS, device="cuda")
    x = torch.randn(group.size, TOKENS, HIDDEN, device="cuda")[group.rank]
    with ep.Buffer(group, ep.Config(EXPERTS, TOP_K, HIDDEN, TOKENS, dtype=x.dtype)) as buffer:
        matrices = x.new_zeros(len(buffer.local_experts), HIDDEN, HIDDEN, requires_grad=True)
        optimizer, losses = torch.optim.SGD([matrices], lr=1 / (4 * HIDDEN)), []
        for _ in range(10):
            optimizer.zero_grad()
            (value := loss(matrices, x, router)).backward()
            optimizer.step()
            losses.append(value.item())
        buffer.check()
    assert losses[-1] < losses[0] / 10, losses
    return f"rank {group.rank}: the loss fell from {losses[0]:.0f} to {losses[-1]:.0f}"


if __name__ == "__main__":
    print(*ep.spawn(train, 2), sep="\n")
