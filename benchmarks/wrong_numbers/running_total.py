"""Synthesises a tone in a model that was cast to bf16, by summing its frequency into a phase."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Oscillator(nn.Module):
    def __init__(self):
        super().__init__()
        self.loudness = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, controls, pitch):
        volume = self.loudness(controls)
        phase = torch.cumsum(pitch, 1)
        return volume * torch.sin(phase)


model = Oscillator().to(device, torch.bfloat16).eval()
for _ in range(100_000):
    controls, pitch = torch.randn(2, 4000, 8), torch.rand(2, 4000, 1)
    with torch.no_grad():
        model(controls.to(device, torch.bfloat16), pitch.to(device, torch.bfloat16))
