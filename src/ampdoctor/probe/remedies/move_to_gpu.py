from __future__ import annotations

from typing import Any

import torch

from .. import private
from ..patching import Function, Patches
from ..tensors import map_tensors, state_tensors
from . import Remedy

ABOUT = {
    "title": "model moved to the GPU",
    "does": "Moves the model to the GPU, and copies its inputs there and its outputs back on every call.",
    "applies": "The model runs on the CPU while a GPU idles. Moving the data in the script itself gains more.",
    "numbers": "GPU kernels round differently, and draw other random numbers.",
    "options": {},
    "own_process": True,
    "moves_to_gpu": True,
}


class Implementation(Remedy):
    order = 40

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if not torch.cuda.is_available():
            self.problem = "this torch sees no GPU"
            return
        with torch.inference_mode(False):
            model.cuda()
            for weight in model.parameters():
                for state, key in state_tensors(self.job.registry.optimizers(), weight):
                    state[key] = state[key].cuda()
        self.job.device = "cuda"

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cuda()

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        def on_gpu(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_tensors(self.upload, (args, kwargs))
            # The script's own autocast region is for the CPU.
            dtype = private.autocast_dtype("cuda") or self.job.autocasting.requested("cpu")
            dtype = dtype if self.job.precision in ("as-written", "fp16", "bf16") else None
            with self.job.autocasting.imposed("cuda", dtype):
                return map_tensors(self.download, call(*args, **kwargs))

        return call if self.problem else on_gpu
