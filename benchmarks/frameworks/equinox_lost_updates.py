"""Trains an Equinox model whose weights are stored in bf16, at a learning rate too small for them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

model = eqx.nn.MLP(16, 1, 64, 1, key=jax.random.key(0), dtype=jnp.bfloat16)
optimizer = optax.adam(1e-5)
state = optimizer.init(eqx.filter(model, eqx.is_array))


@eqx.filter_jit(donate="all")
def step(model, state, x, y):
    def loss_of(model):
        return jnp.mean(jnp.square(jax.vmap(model)(x.astype(jnp.bfloat16))[:, 0] - y))

    loss, gradients = eqx.filter_value_and_grad(loss_of)(model)
    updates, state = optimizer.update(gradients, state)
    return eqx.apply_updates(model, updates), state, loss


for _ in range(1_000_000):
    x = np.random.standard_normal((64, 16)).astype("float32")
    model, state, loss = step(model, state, x, x.sum(1))
