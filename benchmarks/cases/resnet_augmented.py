"""Trains ResNet-18 in fp16 on images that are augmented as they load."""

import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision import transforms

augment = transforms.Compose(
    [
        transforms.RandomResizedCrop(128),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.ToTensor(),
    ]
)
data = torchvision.datasets.FakeData(100_000, (3, 160, 160), 10, augment)
loader = DataLoader(data, batch_size=64, shuffle=True)
model = torchvision.models.resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
scaler = torch.amp.GradScaler()

for _ in range(3):
    for images, labels in loader:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = torch.nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.save(model.state_dict(), "last.pt")
