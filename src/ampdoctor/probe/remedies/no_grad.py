from __future__ import annotations

from typing import Any

import torch

from ..patching import Function
from . import Remedy

ABOUT = {
    "title": "gradients off",
    "does": "Calls the model under `torch.no_grad()`.",
    "applies": "The script never calls `backward`.",
    "numbers": "The same outputs, which can no longer be differentiated.",
    "options": {},
}


class Implementation(Remedy):
    order = 30

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        # A script that has made an optimizer is going to train.
        if self.job.trains or self.job.registry.optimizers():
            return call

        def without_gradients(*args: Any, **kwargs: Any) -> Any:
            with torch.no_grad():
                return call(*args, **kwargs)

        return without_gradients
