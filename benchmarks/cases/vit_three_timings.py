"""Times five ViT-L passes each in fp32, under autocast and with TF32."""

import time

import timm
import torch

with torch.device("cuda"):
    model = timm.create_model("vit_large_patch16_384", num_classes=0, drop_path_rate=0.3)
    images = torch.rand(32, 3, 384, 384)


def five_passes(label, amp=False):
    torch.cuda.synchronize()
    begin = time.time()
    for _ in range(5):
        with torch.cuda.amp.autocast(enabled=amp):
            features = model(images)
        features.sum().backward()
    torch.cuda.synchronize()
    print(label, round(time.time() - begin, 3), "s")


five_passes("warm-up")
five_passes("fp32")
five_passes("autocast", amp=True)
torch.backends.cuda.matmul.allow_tf32 = True
five_passes("tf32")
