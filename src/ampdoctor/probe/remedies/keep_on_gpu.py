from __future__ import annotations

from typing import Any

import torch

from . import move_to_gpu

ABOUT = {
    "title": "model and data on the GPU",
    "does": "Moves the model to the GPU, uploads a constant input once, and leaves the outputs there.",
    "applies": "As a proof only: the rest of the script may expect its results on the CPU.",
    "numbers": "GPU kernels round differently, and draw other random numbers.",
    "options": {},
    "own_process": True,
    "moves_to_gpu": True,
    "proof_only": True,
}


class Implementation(move_to_gpu.Implementation):
    def set_up(self) -> None:
        self._uploaded: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        key = (tensor.shape, tensor.dtype)
        if key not in self._uploaded or self._uploaded[key][0] is not tensor:
            self._uploaded[key] = (tensor, tensor.cuda())
        return self._uploaded[key][1]

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor
