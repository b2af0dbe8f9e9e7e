from __future__ import annotations

import torch

from ...probe.core.patching import Patches
from ...probe.torch.remedy import Remedy
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
    def activate(self, undo: Patches) -> None:
        deterministic = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, deterministic, warn_only=warn_only)
        undo.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        undo.set(torch.backends.cudnn, "deterministic", False)
        # The script may turn anomaly detection on again in every step.
        undo.wrap(torch, "set_anomaly_enabled", lambda switch, *_, **__: switch(False))

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        torch.set_anomaly_enabled(False)
        torch.backends.cudnn.deterministic = False
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)
