"""Trains a small CNN with Lightning, validating after each epoch."""

import sys
import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(6)]
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3, 2), *blocks, nn.Flatten(), nn.Linear(16 * 7 * 7, 8))

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10**5
images = torch.randn(4100, 3, 16, 16)
data = TensorDataset(images, images[:, 0, 0, :8].argmax(1))
trainer = lightning.Trainer(precision="bf16-mixed", devices=1, max_steps=steps, enable_progress_bar=False)
begin = time.perf_counter()
trainer.fit(Classifier(), DataLoader(data, 16, shuffle=True), DataLoader(data, 1024))
print(f"{time.perf_counter() - begin:.2f} s")
