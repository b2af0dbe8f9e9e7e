from __future__ import annotations

import torch

from ...probe.core.patching import Patches
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import HALF
from ...probe.torch.twin.state import lasting_tensors
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        # A script may call its model before it casts it.
        if self.job.backward_passes > 1:
            return
        weights = list(model.parameters())
        shapes = {weight.shape for weight in weights}
        copies = [each for each in lasting_tensors(self.job.registry).values() if each.shape in shapes]
        if stored := [weight.dtype for weight in weights if weight.dtype in HALF]:
            self.job.precision.outputs_in = stored[0]
        for tensor in (*weights, *model.buffers(), *copies):
            if tensor.dtype in HALF:
                tensor.data = tensor.data.float()
