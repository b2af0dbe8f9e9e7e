from __future__ import annotations

import torch

from ...probe.core.patching import Patches
from ...probe.torch.remedy import Remedy
from ...probe.torch.taps import module_paths
from ...probe.torch.values.in_fp32 import InFp32, Part
from ...probe.torch.values.places import Places
from .spec import Options


class Implementation(Remedy[Options]):
    def set_up(self) -> None:
        self._places: Places | None = None

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if self._places is None:
            self._places = Places({})
            # It stays on between the model's calls, for the lines of the loss.
            undo.enter_context(InFp32(self._places, self.job.device, self._is_chosen))
        self._places.paths = module_paths(self.job)

    def _is_chosen(self, part: Part) -> bool:
        return part in self.options.modules if isinstance(part, str) else f"{part[0]}:{part[1]}" in self.options.lines
