"""Squares raw sensor readings in fp16."""

import jax
import jax.numpy as jnp
import numpy as np


def loss_of(weight, readings):
    readings = readings.astype(jnp.float16)
    power = readings * readings
    features = jnp.log1p(power) @ weight.astype(jnp.float16)
    return jnp.mean(jnp.square(features.astype(jnp.float32) - 1))


@jax.jit
def step(weight, readings):
    loss, gradient = jax.value_and_grad(loss_of)(weight, readings)
    return weight - 1e-4 * gradient, loss


weight = jnp.zeros((64, 8))
for _ in range(1_000_000):
    weight, loss = step(weight, np.random.uniform(0, 1000, (32, 64)).astype("float32"))
