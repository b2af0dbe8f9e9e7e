"""Scores batches with ResNet-101 in fp16; it runs out of memory part of the way through."""

import torch
import torchvision

model = torchvision.models.resnet101().cuda().eval()
scores = []
for _ in range(500):
    images = torch.randn(8, 3, 224, 224, device="cuda")
    with torch.autocast("cuda", torch.float16):
        scores.append(model(images))
print(torch.cat(scores).argmax(1).bincount().max())
