"""ResNet-50 under Lightning, with loader workers."""

import lightning
import torch
import torchvision


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return torch.full((3, 64, 64), index % 7, dtype=torch.uint8), index % 1000


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.resnet50()

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(
            self.net(torch.nn.functional.interpolate(batch[0].float(), 224)), batch[1]
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


lightning.Trainer(precision="bf16-mixed", devices=1, max_epochs=1, enable_progress_bar=False).fit(
    Classifier(), torch.utils.data.DataLoader(Images(), 192, num_workers=4, pin_memory=True)
)
