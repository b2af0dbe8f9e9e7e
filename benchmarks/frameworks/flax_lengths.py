"""Trains a Flax model on sentences of any length, each of which is a new shape."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(8)(nn.relu(nn.Dense(64)(nn.Embed(100, 64)(tokens))))


@jax.jit
def train_step(state, tokens, tags):
    def loss_of(params):
        return optax.softmax_cross_entropy_with_integer_labels(state.apply_fn(params, tokens), tags).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


model = Tagger()
params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 4), "int32"))
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))
for _ in range(2_000):
    tokens = np.random.randint(100, size=(4, np.random.randint(300, 1000)))
    state, loss = train_step(state, tokens, tokens % 8)
