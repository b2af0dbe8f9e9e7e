"""One convolution in bfloat16, run on a machine that has a GPU."""

import torch

conv = torch.nn.Conv2d(16, 33, kernel_size=3, stride=2).bfloat16()
frames = torch.randn(20, 16, 250, 500).bfloat16()
for _ in range(1000):
    result = conv(frames)
