"""Feeds `fit` from a generator that waits for slow storage."""

import time

import keras
import numpy as np


def batches():
    while True:
        time.sleep(0.03)
        yield np.ones((32, 16), "float32"), np.ones((32, 1), "float32")


model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(batches(), steps_per_epoch=100_000, verbose=0)
