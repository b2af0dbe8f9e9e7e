"""Reads each sample from slow storage, in a DataLoader without workers."""

import time

import numpy as np
from mxnet import autograd, gluon


class Samples(gluon.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.004)
        return np.full(32, index % 7, "float32")


net = gluon.nn.Dense(4)
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "adam")
for x in gluon.data.DataLoader(Samples(), batch_size=8):
    with autograd.record():
        loss = net(x).square().mean()
    loss.backward()
    trainer.step(8)
    print(loss.asscalar())
