"""Finds the first module whose output is not finite."""

from __future__ import annotations

from typing import Any

import torch

from .. import wire
from ..core.frames import user_site
from ..core.patching import Function
from . import compat
from .job import Job
from .models import Model
from .taps import StepContext, Tap, module_paths
from .tensors import floats_in


def check_finite(context: StepContext, order: wire.CheckFinite) -> wire.Steps[wire.Finiteness]:
    watch = _Watch(module_paths(context.job))
    yield from context.tapped_step(watch, watch.nested if order.deep and not compat.has_compiled() else None)
    return wire.Finiteness(watch.finite, None if watch.finite else watch.first)


def are_weights_finite(job: Job) -> bool:
    weights = [model.weight for model in job.registry.models() if model.weight is not None]
    plain = [weight.detach() for weight in weights if type(weight) is torch.nn.Parameter and not weight.is_meta]
    try:
        return not job.trains or all(bool(weight.sum(dtype=torch.float32).isfinite()) for weight in plain)
    except RuntimeError:  # a sharded weight whose storage is freed
        return True


def _is_broken(value: Any) -> bool:
    # Minus infinity is how masks are written.
    return any(tensor.numel() and not bool(tensor.detach().max() < torch.inf) for tensor in floats_in(value))


class _Watch(Tap):
    def __init__(self, paths: dict[int, str]) -> None:
        self.finite = True
        self.first: wire.FirstNotFinite | None = None
        self._paths = paths

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            if _is_broken(output):
                self.finite = False
                self._blame(module, (args, kwargs))
            return output

        return watched

    def nested(self, call: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = call(module, *args, **kwargs)
        if self.first is None and _is_broken(output):
            self._blame(module, (args, kwargs))
        return output

    def after_backward(self, losses: list[torch.Tensor]) -> None:
        if not all(bool(loss.detach().isfinite().all()) for loss in losses):
            self.finite = False
            self.first = self.first or wire.FirstNotFinite(user_site())

    def _blame(self, module: torch.nn.Module, inputs: Any) -> None:
        if self.first is None:
            largest = max(
                (float(tensor.detach().abs().max()) for tensor in floats_in(inputs) if tensor.numel()), default=0.0
            )
            kind = type(module).__name__
            path = self._paths.get(id(module), kind)
            self.first = wire.FirstNotFinite(user_site(), path, kind, largest if largest < torch.inf else None)
