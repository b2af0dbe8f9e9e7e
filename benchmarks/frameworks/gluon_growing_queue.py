"""Draws a large batch in each step and never reads a result, so the loop runs far ahead of MXNet's engine."""

import numpy as np
from mxnet import autograd, gluon, nd

net = gluon.nn.Sequential()
net.add(gluon.nn.Dense(256, activation="relu"), gluon.nn.Dense(10))
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4})
images = np.ones((512, 4096), "float32")
for _ in range(1_000_000):
    x = nd.array(images)
    with autograd.record():
        loss = net(x).square().mean()
    loss.backward()
    trainer.step(512)
