"""An expert-parallel MoE layer in one CUDA graph, on two ranks."""

import cupy as cp
import numpy as np

import cupy_ep as ep

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 8, 2, 512, 256, 32


def random(seed, *shape):
    values = np.random.default_rng(seed).standard_normal(shape) / shape[-1] ** 0.5
    return cp.asarray(values.astype("bfloat16"))


def serve(group):
    with ep.Buffer(group, ep.Config(EXPERTS, TOP_K, HIDDEN, max_tokens=TOKENS)) as buffer:
        router = ep.Router(random(0, EXPERTS, HIDDEN), TOP_K)
        gate_up = cp.stack([random((1, e), 2 * INTERMEDIATE, HIDDEN) for e in buffer.local_experts])
        down = cp.stack([random((2, e), HIDDEN, INTERMEDIATE) for e in buffer.local_experts])
        moe = ep.MoE(buffer, router, ep.Experts(gate_up, down))

        def step_by_step(x):
            """The same layer. Experts of your own would go in the middle."""
            got = buffer.dispatch(x, *router(x))
            y = ep.experts.swiglu(got, gate_up, down)
            return buffer.combine(y, got.handle)

        x = cp.empty((TOKENS, HIDDEN), "bfloat16")
        with ep.capture() as graph:
            out = moe(x)

        for step in range(3):
            x[...] = random((3, group.rank, step), TOKENS, HIDDEN)
            graph.launch()
            # Eager calls and replays mix freely, and give the same bits.
            assert (out == step_by_step(x)).all()
        buffer.check()
        return f"rank {group.rank} served experts {list(buffer.local_experts)}"


if __name__ == "__main__":
    print(*ep.spawn(serve, 2), sep="\n")
