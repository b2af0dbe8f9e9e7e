from __future__ import annotations

import torch

from ..patching import Patches
from . import Remedy

ABOUT = {
    "title": "cuDNN settings",
    "does": "Sets `torch.backends.cudnn.enabled` or `torch.backends.cudnn.benchmark`.",
    "applies": "cuDNN is off; or shapes are fixed and autotuning is off; or shapes keep changing and it is on.",
    "numbers": "Other algorithms round differently. With autotuning the choice can differ from run to run.",
    "options": {"enabled": "bool", "benchmark": "bool"},
    # cuDNN keeps the plan of a shape for the life of the process.
    "own_process": True,
}


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        for name, value in self.options.items():
            undo.set(torch.backends.cudnn, name, value)

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        # The script sets these too, after the remedy was activated.
        for name, value in self.options.items():
            setattr(torch.backends.cudnn, name, value)
