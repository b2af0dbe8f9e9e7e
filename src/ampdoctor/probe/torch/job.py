"""The user's job, as the probe and the remedies know it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..core.patching import Patches
from . import compat
from .models import Registry, is_sharded
from .precision import Precision

_UNTRACEABLE = (torch.nn.DataParallel, torch.jit.ScriptModule)


class Job:
    def __init__(self, measuring: bool, give_up_precision: Callable[[str], None]) -> None:
        self.measuring = measuring
        self.patches = Patches()  # those that last for as long as the probe is attached
        self.registry = Registry()
        self.precision = Precision(self.patches, self.registry, lambda: self.busy, give_up_precision)
        self.device = "cpu"
        self.device_index: int | None = None  # a script may use cuda:1 without making it the current device
        self.busy = False  # inside a call that is already being handled
        self.updating = False  # inside an optimizer's step
        self.trains = False
        self.trains_in_call = False  # the model's call holds the backward pass, as a compiled training step does
        self.backward_passes = 0
        self.differentiates_inputs = False  # the latest model call had an argument that is a leaf and needs a gradient
        self.is_odd_call = False  # its shapes will hardly come again, so it is not traced
        self.is_occasional_call = False  # the latest model call is one of validation, rollouts or sampling
        self.any_module = False  # whether modules without weights count as models
        self.script_compiles = False
        self.replays_updates = False  # no remedy has to notice a write to the weights
        self.in_recipe = False  # the setting must be safe for a real job, and not only for timing
        self.graph_runners: dict[Any, Any] = {}  # the setting's, for each traced graph

    def tracing_obstacle(self, module: torch.nn.Module) -> str | None:
        if self.script_compiles:
            return "the script compiles by itself"
        if is_sharded(module) or any(isinstance(part, _UNTRACEABLE) for part in module.modules()):
            return "FSDP, DataParallel and TorchScript models are not traced"
        if any(isinstance(part, torch.nn.RNNBase) and part.dropout for part in module.modules()):
            return "cuDNN keeps the dropout state of a recurrent layer where tracing would disturb it"
        return self.passing_tracing_obstacle(module)

    def passing_tracing_obstacle(self, module: torch.nn.Module) -> str | None:
        """One that may turn up in any call."""
        if compat.has_global_module_hooks():
            return "the script has hooks on every module"
        if self.precision.uses_copies(module) or self.precision.autocasting.widened:
            return "the recipe's precision needs casts that a traced graph would not hold"
        return None
