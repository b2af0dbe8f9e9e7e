from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ..patching import Function, Patches
from ..tensors import HALF, map_tensors, widen
from . import Remedy

ABOUT = {
    "title": "operators in fp32",
    "does": "Runs the named operators, and so their backward passes, in fp32, and casts the result back.",
    "applies": "Their atomic additions are slow in half precision.",
    "numbers": "More exact: sums are accumulated in fp32.",
    "options": {"operators": "list"},
    "half_only": True,
}


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        for name in self.options.get("operators", []):
            owners = [owner for owner in (torch, torch.Tensor, functional) if hasattr(owner, name)]
            if not owners:
                self.problem = f"torch has no operator named {name}"
            for owner in owners:
                undo.wrap(owner, name, _in_fp32)
            undo.wrap(torch.Tensor, f"{name}_", _in_fp32_in_place)


def _in_fp32(call: Function, *args: Any, **kwargs: Any) -> Any:
    first = args[0] if args else kwargs.get("input")
    if not isinstance(first, torch.Tensor) or first.dtype not in HALF or "out" in kwargs:
        return call(*args, **kwargs)
    args, kwargs = map_tensors(widen, (args, kwargs))
    return map_tensors(lambda t: t.type(first.dtype) if t.is_floating_point() else t, call(*args, **kwargs))


def _in_fp32_in_place(call: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.dtype not in HALF:
        return call(tensor, *args, **kwargs)
    args, kwargs = map_tensors(widen, (args, kwargs))
    return tensor.copy_(call(tensor.float(), *args, **kwargs))
