"""Uses the policy "bfloat16" where "mixed_bfloat16" was meant, at a learning rate too small for such weights."""

import keras
import numpy as np

keras.config.set_dtype_policy("bfloat16")
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(1e-5), "mse")
x = np.random.standard_normal((64_000, 16)).astype("float32")
model.fit(x, x.sum(1), batch_size=64, epochs=10_000, verbose=0)
