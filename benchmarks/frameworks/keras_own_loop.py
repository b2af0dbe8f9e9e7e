"""A sound custom loop on TensorFlow, in mixed_float16 with a loss scale, that reads its batches slowly."""

import os
import time

os.environ["KERAS_BACKEND"] = "tensorflow"
import keras
import numpy as np
import tensorflow as tf

keras.config.set_dtype_policy("mixed_float16")
layers = [keras.layers.Dense(32, activation="relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1, dtype="float32")]
model = keras.Sequential([keras.Input((16,)), *layers])
optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True)[:, 0] - y))
        scaled = optimizer.scale_loss(loss)
    optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
    return loss


def read_batch():
    time.sleep(0.02)
    return np.random.standard_normal((32, 16)).astype("float32")


for _ in range(1_000_000):
    x = read_batch()
    train_step(x, x.sum(1))
