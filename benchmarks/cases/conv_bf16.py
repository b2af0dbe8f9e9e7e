"""One convolution cast to bfloat16. Run with TORCH_CUDNN_V8_API_DISABLED=1, which is how torch 1.11 behaved."""

import torch

dtype = torch.bfloat16
conv = torch.nn.Conv2d(16, 33, kernel_size=3, stride=2).to("cuda", dtype)
frames = torch.randn(20, 16, 500, 1000, device="cuda", dtype=dtype)
for _ in range(1000):
    result = conv(frames)
