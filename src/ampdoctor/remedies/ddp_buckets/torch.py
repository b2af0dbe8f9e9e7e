from __future__ import annotations

import inspect
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ...probe.core.patching import Function, Patches
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from .spec import Options


class Implementation(Remedy[Options]):
    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        """A hook may compress each bucket as a whole."""
        has_hook = any(map(compat.has_communication_hook, job.registry.modules()))
        return Obstacles("the script has a communication hook" if has_hook else None)

    def activate(self, undo: Patches) -> None:
        undo.wrap(DistributedDataParallel, "__init__", self._construct)

    def _construct(self, construct: Function, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(construct).bind(*args, **kwargs).arguments
        if any(name.startswith("bucket_cap_mb") and value is not None for name, value in given.items()):
            self.pass_over("the script sets bucket_cap_mb")
            construct(*args, **kwargs)
        else:
            construct(**{**given, "bucket_cap_mb": self.options.megabytes})
