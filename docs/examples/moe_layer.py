"""An expert-parallel MoE layer in one CUDA graph, on two ranks."""

import cupy as cp
import numpy as np

import cupy_ep as ep

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 8, 2, 512, 256, 32


def random(seed, *shape):
    values = np.random.default_rng(seed).standard_normal(shape) / shape[-1] ** 0.5
    return cp.asarray(values.astype("bfloat16"))


def route(x, router):
    """Top-k and softmax with no matrix product and no sort: CuPy can capture neither."""
    logits = (x.astype("float32")[:, None, :] * router.astype("float32")).sum(axis=2)
    ids, chosen = [], []
    for _ in range(TOP_K):
        ids.append(logits.argmax(axis=1)[:, None])
        chosen.append(logits.max(axis=1)[:, None])
        logits = cp.where(cp.arange(EXPERTS) == ids[-1], -cp.inf, logits)
    scores = cp.exp(cp.concatenate(chosen, axis=1) - chosen[0])
    return cp.concatenate(ids, axis=1), scores / scores.sum(axis=1, keepdims=True)


def serve(group):
    with ep.Buffer(group, ep.Config(EXPERTS, TOP_K, HIDDEN, max_tokens=TOKENS)) as buffer:
        router = random(0, EXPERTS, HIDDEN)
        gate_up = cp.stack([random((1, e), 2 * INTERMEDIATE, HIDDEN) for e in buffer.local_experts])
        down = cp.stack([random((2, e), HIDDEN, INTERMEDIATE) for e in buffer.local_experts])

        def layer(x):
            got = buffer.dispatch(x, *route(x, router), quantize="fp8")
            return buffer.combine(ep.experts.swiglu(got, gate_up, down), got.handle)

        x = cp.empty((TOKENS, HIDDEN), "bfloat16")
        with ep.capture() as graph:
            out = layer(x)

        for step in range(3):
            x[...] = random((3, group.rank, step), TOKENS, HIDDEN)
            graph.launch()
            # Eager calls and replays mix freely, and give the same bits.
            assert (out == layer(x)).all()
        buffer.check()
        return f"rank {group.rank} served experts {list(buffer.local_experts)}"


if __name__ == "__main__":
    print(*ep.spawn(serve, 2), sep="\n")
