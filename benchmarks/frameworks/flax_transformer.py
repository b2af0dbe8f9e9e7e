"""Trains a Flax transformer in fp32. Nothing is wrong with it. Without a GPU, everything is far smaller."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

WIDTH, LENGTH, WORDS = (2048, 512, 8192) if jax.default_backend() == "gpu" else (64, 16, 128)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        hidden, mask = nn.Embed(WORDS, WIDTH)(tokens), nn.make_causal_mask(tokens)
        for _ in range(2):
            hidden += nn.MultiHeadDotProductAttention(8)(nn.LayerNorm()(hidden), mask=mask)
            hidden += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(hidden))))
        return nn.Dense(WORDS)(nn.LayerNorm()(hidden))


@jax.jit
def train_step(state, tokens):
    def loss_of(params):
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


model, random = Transformer(), np.random.default_rng(0)
params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 4), "int32"))
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-4))
for _ in range(100_000):
    state, loss = train_step(state, (random.zipf(1.2, (16, LENGTH + 1)) % WORDS).astype("int32"))
