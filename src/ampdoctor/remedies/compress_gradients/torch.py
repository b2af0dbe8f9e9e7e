from __future__ import annotations

import torch
from torch.nn.parallel import DistributedDataParallel

from ...probe.core.patching import Patches
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from ..spec import NoOptions


def _obstacle(model: torch.nn.Module) -> str | None:
    if compat.has_communication_hook(model):
        return "the script has a communication hook"
    if any(weight.requires_grad and weight.dtype is not torch.float32 for weight in model.parameters()):
        return "some weights are not in fp32"
    return None


class Implementation(Remedy[NoOptions]):
    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        return Obstacles(next(filter(None, map(_obstacle, job.registry.modules())), None))

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

        for part in model.modules():
            if not isinstance(part, DistributedDataParallel):
                continue
            if reason := _obstacle(part):
                self.pass_over(reason)
            else:
                # Under its own name, DDP refuses that hook for gloo, which does take bf16.
                part.register_comm_hook(part.process_group, lambda group, bucket: bf16_compress_hook(group, bucket))
