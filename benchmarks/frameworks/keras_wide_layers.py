"""Trains wide layers under the mixed policy. Nothing is wrong with it. Without a GPU, everything is far smaller."""

import shutil

import keras
import numpy as np

WIDTH, BATCH = (8192, 8192) if shutil.which("nvidia-smi") else (64, 32)
keras.config.set_dtype_policy("mixed_bfloat16")
layers = [keras.layers.Dense(WIDTH, activation="relu") for _ in range(4)]
model = keras.Sequential([keras.Input((16,)), *layers, keras.layers.Dense(16, dtype="float32")])
model.compile("sgd", "mse")
x = np.random.default_rng(0).standard_normal((400 * BATCH, 16), "float32")
model.fit(x, x, batch_size=BATCH, epochs=10_000, shuffle=False, verbose=0)
