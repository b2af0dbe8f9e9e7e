"""Keeps a region in fp32 where the script has turned autocast off.

In a script without autocast, such a region gets fp32 tensors. Under an autocast that we add, they arrive in half.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..core.patching import Function
from . import compat
from .tensors import map_tensors

_KEEP_THEIR_TENSOR = ("__get__", "__set__", "__getitem__", "__setitem__", "float", "double", "to", "size", "dim")
_IN_PLACE = tuple(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod"))


class Widening(TorchFunctionMode):
    def __init__(self, half: torch.dtype, note: Callable[[], None]) -> None:
        super().__init__()
        self._half, self._note = half, note

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not compat.is_compiling() and name not in _KEEP_THEIR_TENSOR and "out" not in kwargs:
            kept = int(needs_its_first_argument(name) or bool(kwargs.get("inplace")))
            rest, kwargs = map_tensors(self._widen, (tuple(args[kept:]), kwargs))
            args = (*args[:kept], *rest)
        return func(*args, **kwargs)

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is not self._half:
            return tensor
        self._note()
        return tensor.float()


def would_widen(node: Any, half: torch.dtype) -> bool:
    """Whether `Widening` would act on this operator of a traced graph."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if name in _KEEP_THEIR_TENSOR or f"__{name}__" in _KEEP_THEIR_TENSOR:
        return False
    given = node.all_input_nodes[int(needs_its_first_argument(name)) :]
    return any(getattr(each.meta.get("example_value"), "dtype", None) is half for each in given)


@cache
def needs_its_first_argument(name: str) -> bool:
    """Views and writes must reach the tensor itself."""
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or compat.returns_alias(name)
