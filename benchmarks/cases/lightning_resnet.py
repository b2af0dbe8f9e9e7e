"""ResNet-50 under Lightning in bf16-mixed. Run with TORCH_CUDNN_V8_API_DISABLED=1, which is how torch 1.11 behaved."""

import lightning
import torch
import torchvision


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.resnet50()

    def training_step(self, batch, index):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


batch = torch.randn(64, 3, 224, 224, device="cuda"), torch.randint(0, 1000, (64,), device="cuda")
trainer = lightning.Trainer(precision="bf16-mixed", devices=1, max_epochs=1, enable_progress_bar=False)
trainer.fit(Classifier(), torch.utils.data.DataLoader([batch] * 2500, batch_size=None))
