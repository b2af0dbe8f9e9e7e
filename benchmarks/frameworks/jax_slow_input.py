"""Waits for slow storage before each step. It computes the gradients and applies them in two jitted functions."""

import time

import jax
import jax.numpy as jnp
import numpy as np


def batches():
    while True:
        time.sleep(0.02)
        yield np.random.standard_normal((32, 64)).astype("float32")


gradients_of = jax.jit(jax.grad(lambda weight, x: jnp.mean(jnp.square(x @ weight - x))))
update = jax.jit(lambda weight, gradient: weight - 0.1 * gradient)
weight = jnp.zeros((64, 64))
for x in batches():
    weight = update(weight, gradients_of(weight, x))
