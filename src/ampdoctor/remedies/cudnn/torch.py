from __future__ import annotations

from functools import partial

import torch

from ...probe.core.patching import Patches
from ...probe.torch.remedy import Remedy
from ..flags import HeldFlags
from .spec import Options


def _read() -> dict[str, bool]:
    return {"enabled": bool(torch.backends.cudnn.enabled), "benchmark": bool(torch.backends.cudnn.benchmark)}


class Implementation(Remedy[Options]):
    def activate(self, undo: Patches) -> None:
        self._flags, self._wanted = HeldFlags(_read, partial(setattr, torch.backends.cudnn)), self.options.chosen()
        undo.callback(self._flags.release)
        if self.job.any_module or self.job.precision.autocasting.held_for:
            self._flags.hold(self._wanted)  # a loop of plain functions makes no model call

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        self._flags.hold(self._wanted)
