from __future__ import annotations

import torch

from ...probe.core.patching import Patches
from ...probe.torch.remedy import Remedy
from ..flags import HeldFlags
from .spec import Options

_BACKENDS = [
    name for name in ("cudnn", "flash", "mem_efficient", "math") if hasattr(torch.backends.cuda, f"enable_{name}_sdp")
]


def _read() -> dict[str, bool]:
    return {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _BACKENDS}


def _write(name: str, enabled: bool) -> None:
    getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)


class Implementation(Remedy[Options]):
    def activate(self, undo: Patches) -> None:
        self._flags, self._wanted = HeldFlags(_read, _write), self.options.chosen()
        undo.callback(self._flags.release)

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        if self.job.differentiates_inputs and any(self._wanted.values()):
            self.step_aside("the script may take a gradient of a gradient, which fused attention cannot give")
        else:
            self._flags.hold(self._wanted)
