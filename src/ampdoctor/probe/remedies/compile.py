from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..autocasting import no_autocast_cache
from ..patching import Function
from . import Remedy

ABOUT = {
    "title": "torch.compile",
    "does": "Calls the model through `torch.compile`. The model object, and so its checkpoints, stay as they are.",
    "applies": "Much of the step is small or memory-bound kernels that can be fused.",
    "numbers": "Fused kernels keep intermediate values in fp32, and draw other dropout masks.",
    "options": {"mode": "str"},
    "slow_start": True,
}


class Implementation(Remedy):
    order = 10

    def set_up(self) -> None:
        self._compiled: dict[int, Any] = {}

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        # In a training job, compiling again for validation would rarely pay.
        if self.job.trains and not torch.is_grad_enabled() and not self.job.measuring:
            return call
        if id(model) not in self._compiled:
            self._compiled[id(model)] = torch.compile(model, mode=self.options.get("mode", "default"))
        return partial(_call, self._compiled[id(model)])


def _call(compiled: Function, /, *args: Any, **kwargs: Any) -> Any:
    # As under CUDA graphs, so that the same compiled code serves with and without them.
    with no_autocast_cache():
        return compiled(*args, **kwargs)
