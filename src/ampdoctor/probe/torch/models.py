"""The top-level models and optimizers that the script has used."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..core.frames import locals_of, user_frames
from .gradients import has_accumulator_hooks
from .tensors import ORDINARY

# Calls without gradients belong to the step once they have followed this many backward passes in a row.
_REGULAR_CALLS = 3


class Model:
    def __init__(self, module: torch.nn.Module, number: int) -> None:
        self.reference = weakref.ref(module)
        self.number = number
        weights = [p for p in module.parameters() if p.is_floating_point() and not torch.nn.parameter.is_lazy(p)]
        # The largest weight speaks for the model: its norm layers may be kept in another dtype.
        self.weight: torch.Tensor | None = max(weights, key=torch.Tensor.numel, default=None)
        owners = (
            (part, name)
            for part in module.modules()
            for name, each in part.named_parameters(recurse=False)
            if each is self.weight
        )
        self._owner = next(((weakref.ref(part), name) for part, name in owners), None)
        self.has_weights = next(module.parameters(), None) is not None or isinstance(module, torch.jit.ScriptModule)
        # A NaN in any layer before it stays in its statistics, even where a GradScaler skips the update.
        norms = [part for part in module.modules() if hasattr(type(part), "reset_running_stats")]
        self._last_norm = weakref.ref(norms[-1]) if norms else lambda: None
        self.size = sum(weight.numel() for weight in weights)
        self.name = type(unwrapped(module)).__name__
        self.path = _path_in_caller(module)
        # Only weights that the script has cast are ever given another dtype.
        cast = [weight for weight in weights if weight.dtype is not torch.float32]
        self.has_gradient_hooks = any(type(w) not in ORDINARY or has_accumulator_hooks(w) for w in cast)
        self.returns_fp32 = False  # a single tensor, in its latest call
        self.compiled_region: torch.dtype | None = None  # of an autocast inside it that its compiled code holds
        self._regular_calls, self._last_pass = 0, -1

    def is_occasional(self, backward_passes: int) -> bool:
        """Notes a call without gradients in a training job. A teacher has one in every step."""
        if backward_passes != self._last_pass:
            self._regular_calls = self._regular_calls + 1 if backward_passes - self._last_pass <= _REGULAR_CALLS else 0
            self._last_pass = backward_passes
        return self._regular_calls < _REGULAR_CALLS

    @property
    def running_variance(self) -> torch.Tensor | None:
        variance = getattr(self._last_norm(), "running_var", None)
        return variance if type(variance) is torch.Tensor and not variance.is_meta else None

    @property
    def is_outdated(self) -> bool:
        """A lazy module has no weights until its first call, and `functional_call` lends others for one call."""
        if self._owner is None:
            return self.weight is None and self.has_weights
        # FSDP swaps its weights all the time, and keeps their dtype.
        current = getattr(self._owner[0](), self._owner[1], None)
        return (
            current is not self.weight
            and self.weight is not None
            and getattr(current, "dtype", self.weight.dtype) != self.weight.dtype
        )


def _path_in_caller(module: torch.nn.Module) -> str | None:
    """For `self.net(x)` in a method such as `training_step`, this is "net"."""
    frame = next(user_frames(), None)
    owner = locals_of(frame).get("self") if frame and frame.f_code.co_varnames[:1] == ("self",) else None
    parts = owner.named_modules() if isinstance(owner, torch.nn.Module) else ()
    return next((path for path, part in parts if part is module and path), None)


class Registry:
    def __init__(self) -> None:
        self._models: dict[int, Model] = {}
        self._optimizers: list[weakref.ref[Any]] = []
        self._count = 0
        self.latest_iterator: Callable[[], Any] = lambda: None  # of a DataLoader

    def model(self, module: torch.nn.Module) -> Model:
        key = id(module)
        model = self._models.get(key)
        if model is None or model.is_outdated:
            if model is None:
                weakref.finalize(module, self._models.pop, key, None).atexit = False
                self._count += 1
            model = self._models[key] = Model(module, self._count if model is None else model.number)
        return model

    def models(self) -> list[Model]:
        return [model for model in list(self._models.values()) if model.has_weights]

    def modules(self) -> list[torch.nn.Module]:
        return [module for module in (model.reference() for model in self.models()) if module is not None]

    def optimizer_number(self, optimizer: Any) -> int:
        for number, reference in enumerate(self._optimizers):
            if reference() is optimizer:
                return number
        self._optimizers.append(weakref.ref(optimizer))
        return len(self._optimizers) - 1

    def optimizers(self) -> list[Any]:
        return [optimizer for optimizer in (reference() for reference in self._optimizers) if optimizer is not None]


_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "module",
}


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    while type(module).__name__ in _WRAPPERS:
        module = getattr(module, _WRAPPERS[type(module).__name__])
    return module


def is_sharded(module: torch.nn.Module) -> bool:
    return any(type(part).__name__.startswith(("FullySharded", "FSDP")) for part in module.modules())


def named_modules(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Paths as the user would write them, without the wrappers of DDP and torch.compile."""
    return list(unwrapped(module).named_modules())
