"""Trains the experts of an MoE layer under jax.jit, on two ranks."""

import os

import jax
import jax.numpy as jnp

import cupy_ep as ep
import cupy_ep.jax

# JAX would otherwise take most of the GPU's memory before the buffer is made.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

EXPERTS, TOP_K, HIDDEN, TOKENS = 8, 2, 256, 32


def random(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


def train(group):
    def loss(matrices, x, router):
        logits, ids = jax.lax.top_k(x @ router, TOP_K)
        # In the batched layout every expert has equally many rows, so one product serves all.
        got = ep.jax.dispatch(buffer, x, ids, jax.nn.softmax(logits), layout="batched")
        return ((ep.jax.combine(buffer, got.x @ matrices, got) - x) ** 2).sum()

    @jax.jit
    def step(matrices, x, router):
        value, gradient = jax.value_and_grad(loss)(matrices, x, router)
        return value, matrices - gradient / (4 * HIDDEN)

    config = ep.Config(EXPERTS, TOP_K, HIDDEN, TOKENS, dtype="float32")
    device = jax.local_devices()[group.rank % jax.local_device_count()]
    with jax.default_device(device), ep.Buffer(group, config) as buffer:
        router, x = random(0, HIDDEN, EXPERTS), random(1 + group.rank, TOKENS, HIDDEN)
        matrices, losses = jnp.zeros((len(buffer.local_experts), HIDDEN, HIDDEN)), []
        for _ in range(10):
            value, matrices = step(matrices, x, router)
            losses.append(float(value))
        buffer.check()
    assert losses[-1] < losses[0] / 10, losses
    return f"rank {group.rank}: the loss fell from {losses[0]:.0f} to {losses[-1]:.0f}"


if __name__ == "__main__":
    print(*ep.spawn(train, 2), sep="\n")
