"""An MoE layer's forward pass on JAX arrays, on two ranks.

Dispatch and combine cannot be traced, so they stand between the functions that are jitted.
"""

import os

import jax
import jax.numpy as jnp

import cupy_ep as ep

# JAX would otherwise take most of the GPU's memory before the buffer is made.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_default_matmul_precision", "highest")

EXPERTS, TOP_K, HIDDEN, TOKENS = 8, 2, 256, 32


def random(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape) / HIDDEN**0.5


@jax.jit
def route(x, router):
    logits, ids = jax.lax.top_k(x @ router, TOP_K)
    return ids, jax.nn.softmax(logits)


@jax.jit
def experts(rows, matrices):
    """In the batched layout every expert has equally many rows, as jit needs."""
    return jnp.tanh(rows @ matrices)


def serve(group):
    with jax.default_device(jax.devices()[group.rank % jax.device_count()]):
        router, matrices = random(0, HIDDEN, EXPERTS), random(1, EXPERTS, HIDDEN, HIDDEN)
        x = random(2 + group.rank, TOKENS, HIDDEN)
        ids, weights = route(x, router)

        with ep.Buffer(group, ep.Config(EXPERTS, TOP_K, HIDDEN, TOKENS, dtype=x.dtype)) as buffer:
            local = matrices[buffer.local_experts.start : buffer.local_experts.stop]
            got = buffer.dispatch(x, ids, weights, layout="batched")
            y = experts(jax.dlpack.from_dlpack(got.x), local)
            out = jax.dlpack.from_dlpack(buffer.combine(y, got.handle))
            buffer.check()

        dense = (weights[..., None] * jnp.tanh(jnp.einsum("th,tkhg->tkg", x, matrices[ids]))).sum(1)
        assert jnp.allclose(out, dense, atol=1e-5)
        return f"rank {group.rank} matches the dense layer"


if __name__ == "__main__":
    print(*ep.spawn(serve, 2), sep="\n")
