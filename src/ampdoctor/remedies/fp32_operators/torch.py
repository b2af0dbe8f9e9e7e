from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function, Patches
from ...probe.torch import compat
from ...probe.torch.operators import Operators, Replacement
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import HALF, map_tensors, widen
from .spec import Options


class Implementation(Remedy[Options]):
    def activate(self, undo: Patches) -> None:
        self._replacements = []
        for name in self.options.operators:
            owners = [owner for owner in (torch, torch.Tensor, functional) if hasattr(owner, name)]
            if not owners:
                return self.step_aside(f"torch has no operator named {name}")
            if compat.returns_alias(name):
                return self.step_aside(f"{name} may return a view, which a cast would turn into a copy")
            self._replacements += [Replacement(owner, name, _in_fp32) for owner in owners]
            self._replacements.append(Replacement(torch.Tensor, f"{name}_", _in_fp32_in_place))
        if not self.job.in_recipe:
            # A proof also reaches the loop's own operators.
            undo.enter_context(Operators(self._replacements))
            self._replacements = []

    def replacements(self) -> list[Replacement]:
        return self._replacements


def _in_fp32(call: Function, *args: Any, **kwargs: Any) -> Any:
    first = args[0] if args else kwargs.get("input")
    if not isinstance(first, torch.Tensor) or first.dtype not in HALF or "out" in kwargs or kwargs.get("inplace"):
        return call(*args, **kwargs)
    args, kwargs = map_tensors(widen, (args, kwargs))
    return map_tensors(lambda t: t.type(first.dtype) if t.is_floating_point() else t, call(*args, **kwargs))


def _in_fp32_in_place(call: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.dtype not in HALF:
        return call(tensor, *args, **kwargs)
    args, kwargs = map_tensors(widen, (args, kwargs))
    return tensor.copy_(call(tensor.float(), *args, **kwargs))
