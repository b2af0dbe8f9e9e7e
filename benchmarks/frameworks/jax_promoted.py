"""Casts its weights to bf16, and then adds an fp32 table of positions, which takes the rest back to fp32."""

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 4096 if jax.default_backend() == "gpu" else 256
POSITIONS = np.sin(np.arange(WIDTH, dtype="float32"))


def loss_of(weights, x):
    first, *others = (weight.astype(jnp.bfloat16) for weight in weights)
    hidden = x.astype(jnp.bfloat16) @ first
    hidden = hidden + POSITIONS
    for weight in others:
        hidden = jnp.tanh(hidden @ weight)
    return jnp.mean(jnp.square(hidden.astype(jnp.float32) - x))


@jax.jit
def step(weights, x):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x)
    return [weight - 0.1 * gradient for weight, gradient in zip(weights, gradients, strict=True)], loss


random = np.random.default_rng(0)
weights = [jnp.asarray(random.standard_normal((WIDTH, WIDTH), "float32") / WIDTH**0.5) for _ in range(5)]
x = jnp.asarray(random.standard_normal((WIDTH, WIDTH), "float32"))
for _ in range(100_000):
    weights, loss = step(weights, x)
