from __future__ import annotations

from typing import Any

import torch

from ...probe.core.patching import Function, Patches
from ...probe.torch import compat
from ...probe.torch.autocasting import own_autocast
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import map_tensors, state_tensors
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
    order = 40

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if not torch.cuda.is_available():
            self.step_aside("this torch sees no GPU")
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
            dtype = compat.autocast_dtype("cuda") or self.job.precision.autocasting.requested("cpu")
            dtype = None if self.job.precision.policy.compute == "fp32" else dtype
            with own_autocast("cuda", dtype):
                return map_tensors(self.download, call(*args, **kwargs))

        return on_gpu
