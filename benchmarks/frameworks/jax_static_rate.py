"""Passes a decaying learning rate as a static argument."""

from functools import partial

import jax
import jax.numpy as jnp


@partial(jax.jit, static_argnames="rate")
def step(weight, x, rate):
    return weight - rate * jax.grad(lambda weight: jnp.mean(jnp.square(x @ weight - x)))(weight)


weight, x = jnp.zeros((64, 64)), jnp.ones((32, 64))
for number in range(1_000_000):
    weight = step(weight, x, 0.1 / (1 + number))
