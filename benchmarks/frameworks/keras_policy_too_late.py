"""Sets the mixed policy after the model is built, so no layer has it. It runs on any backend."""

import keras
import numpy as np

model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(512, activation="relu"), keras.layers.Dense(256)])
keras.config.set_dtype_policy("mixed_bfloat16")
model.compile("sgd", "mse")
x = np.random.standard_normal((25_600, 256)).astype("float32")
model.fit(x, x, batch_size=256, epochs=10_000, verbose=0)
