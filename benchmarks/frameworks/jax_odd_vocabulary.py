"""Trains a bf16 language model whose head has 50,257 outputs. Without a GPU, everything is far smaller."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTH, TOKENS, WORDS = (1024, 8192, 50257) if jax.default_backend() == "gpu" else (64, 32, 257)


def loss_of(weights, features, targets):
    body, head = (weight.astype(jnp.bfloat16) for weight in weights)
    logits = jax.nn.gelu(features @ body) @ head
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets).mean()


@jax.jit
def step(weights, features, targets):
    loss, gradients = jax.value_and_grad(loss_of)(weights, features, targets)
    return [weight - 0.1 * gradient for weight, gradient in zip(weights, gradients, strict=True)], loss


random = np.random.default_rng(0)
weights = [jnp.asarray(0.02 * random.standard_normal((WIDTH, size), "float32")) for size in (WIDTH, WORDS)]
features = jnp.asarray(random.standard_normal((TOKENS, WIDTH), "float32"), jnp.bfloat16)
targets = jnp.asarray(random.integers(WORDS, size=TOKENS))
for _ in range(100_000):
    weights, loss = step(weights, features, targets)
