"""Trains ResNet-18 on 128 images of 32 px."""

import torch
import torchvision

device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.device(device):
    model = torchvision.models.resnet18(num_classes=10)
    x, y = torch.randn(128, 3, 32, 32), torch.randint(10, (128,))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(10**7):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()  # plain.py's step
