"""Finds the first module whose output is not finite."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import torch

from . import private
from .frames import user_site
from .models import Model
from .patching import Function
from .taps import Tap, module_paths, tapped
from .tensors import floats_in

if TYPE_CHECKING:
    from .loop import Loop


def inspect(loop: Loop, order: dict[str, Any]) -> Generator[None, None, dict[str, Any]]:
    watch = _Watch(module_paths(loop.job))
    deep = order["deep"] and not private.has_compiled()
    yield from tapped(loop, watch, 1, watch.nested if deep else None)
    return {"finite": watch.finite, "first": None if watch.finite else watch.first}


def _is_broken(value: Any) -> bool:
    # Minus infinity is how masks are written.
    return any(tensor.numel() and not bool(tensor.detach().max() < torch.inf) for tensor in floats_in(value))


class _Watch(Tap):
    def __init__(self, paths: dict[int, str]) -> None:
        self.finite = True
        self.first: dict[str, Any] | None = None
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
            self.first = self.first or {"module": None, "site": user_site(), "largest_input": None}

    def _blame(self, module: torch.nn.Module, inputs: Any) -> None:
        if self.first is None:
            largest = max(
                (float(tensor.detach().abs().max()) for tensor in floats_in(inputs) if tensor.numel()), default=0.0
            )
            self.first = {
                "module": self._paths.get(id(module), type(module).__name__),
                "kind": type(module).__name__,
                "site": user_site(),
                "largest_input": largest if largest < torch.inf else None,
            }
