"""Runs narrow layers in FP8, where scaling and casting cost more than the matmul saves."""

import sys

import torch
from torch import nn

mended = "--mended" in sys.argv


def scaled(tensor):
    scale = tensor.abs().max().float() / 448
    return (tensor / scale).to(torch.float8_e4m3fn), scale


class Fp8Linear(nn.Linear):
    def forward(self, x):
        (x, x_scale), (weight, weight_scale) = scaled(x), scaled(self.weight)
        return torch._scaled_mm(x, weight.t(), x_scale, weight_scale, out_dtype=torch.bfloat16)


model = nn.Sequential(*[(nn.Linear if mended else Fp8Linear)(512, 512, bias=False) for _ in range(8)])
model, x = model.to("cuda", torch.bfloat16), torch.randn(131072, 512, device="cuda", dtype=torch.bfloat16)
with torch.no_grad():
    for _ in range(10_000):
        model(x)
