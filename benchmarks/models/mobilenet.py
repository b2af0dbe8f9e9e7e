"""Trains MobileNetV3-Large on 128 images of 224 px."""

import torch
import torchvision

device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.device(device):
    model = torchvision.models.mobilenet_v3_large()
    x, y = torch.randn(128, 3, 224, 224), torch.randint(1000, (128,))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(10**7):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()  # plain.py's step
