"""Times each call of a jitted function, and never waits for its result."""

import time

import jax
import jax.numpy as jnp


@jax.jit
def predict(weights, x):
    for weight in weights:
        x = jnp.tanh(x @ weight)
    return x.mean()


weights, x = [jnp.full((512, 512), 0.01)] * 3, jnp.ones((512, 512))
predict(weights, x).block_until_ready()
for _ in range(100_000):
    start = time.perf_counter()
    score = predict(weights, x)
    seconds = time.perf_counter() - start
    print(float(score), seconds)
