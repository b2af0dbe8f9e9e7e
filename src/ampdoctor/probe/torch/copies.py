"""Runs a model on copies of its weights in another dtype, while the weights themselves stay as the script made them.

Gradients flow back through the cast, so hooks, DDP, optimizers, moving averages and checkpoints see nothing new.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from ..core.patching import ByIdentity, Function, Patches
from . import compat
from .gradients import learns
from .tensors import ORDINARY


def obstacle(model: torch.nn.Module, source: torch.dtype) -> str | None:
    for part in model.modules():
        if type(part).__name__ in ("DataParallel", "FullyShardedDataParallel") or isinstance(
            part, torch.jit.ScriptModule
        ):
            return f"the weights of a {type(part).__name__} cannot be given another dtype"
        if any(isinstance(value, torch.Tensor) and value.dtype == source for value in vars(part).values()):
            return f"{type(part).__name__} holds a tensor that is neither a parameter nor a buffer"
    return None


def notice_foreach_writes(patches: Patches) -> None:
    """CUDA's multi-tensor kernels write without asking for a writable pointer, and so leave no trace."""

    def write(original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in () if compat.is_compiling() else tensors:
            if type(tensor) in ORDINARY and not tensor.is_sparse and compat.is_unwritten(tensor):
                tensor.data_ptr()
        return original(tensors, *args, **kwargs)

    for name in dir(torch):
        if name.startswith(("_foreach_", "_fused_ada", "_fused_sgd")) and name.endswith("_"):
            patches.wrap(torch, name, write)


class Cached:
    """A cast that is kept until anything writes to the original. Its user must call `notice_foreach_writes`."""

    def __init__(self, original: torch.Tensor, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.tensor = original.detach().to(dtype)
        self._mark = _mark(original)
        compat.watch_for_writes(original)

    def is_current(self, original: torch.Tensor) -> bool:
        return compat.is_unwritten(original) and _mark(original) == self._mark

    def revalidate(self, original: torch.Tensor) -> bool:
        """Saving a tensor counts as a write, and changes nothing. This synchronises."""
        same = (original.shape, original.device) == (self.tensor.shape, self.tensor.device)
        self._mark = _mark(original)
        return same and torch.equal(original.to(self.tensor.dtype), self.tensor) and compat.watch_for_writes(original)


class Copies:
    def __init__(self, source: torch.dtype, target: torch.dtype) -> None:
        self.source, self.target = source, target
        self._frozen: ByIdentity[Cached] = ByIdentity()

    def lend(self, scope: Patches, in_backward: bool = False) -> None:
        """Within `scope`, `module.weight` gives the copy. In a backward pass only recomputed blocks get it."""
        lent: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        thread = get_ident()
        wanted: Callable[[], bool] = torch.is_grad_enabled if in_backward else lambda: get_ident() == thread

        def get(original: Function, module: torch.nn.Module, name: str) -> Any:
            value = original(module, name)
            if type(value) not in ORDINARY or value.dtype is not self.source or not wanted():
                return value
            # A recomputed block runs a backward pass of its own, and so cannot share a copy with another.
            if in_backward or id(value) not in lent or lent[id(value)][1].requires_grad != learns(value):
                if id(value) in lent:
                    self._write_back(*lent[id(value)])
                lent[id(value)] = value, self._copy(value)
            return lent[id(value)][1]

        def write_back() -> None:
            for pair in lent.values():
                self._write_back(*pair)

        scope.callback(write_back)
        scope.wrap(torch.nn.Module, "__getattr__", get)

    def _copy(self, original: torch.Tensor) -> torch.Tensor:
        if learns(original):
            copy = original.type(self.target)
        else:
            cached = self._frozen.get(original)
            if cached is None or not cached.is_current(original):
                cached = self._frozen[original] = Cached(original, self.target)
            copy = cached.tensor
        compat.is_unwritten(copy) or compat.watch_for_writes(copy)
        return copy

    def _write_back(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        """Running statistics, and weights that the forward pass renormalises."""
        if compat.is_unwritten(copy):
            return
        with torch.inference_mode(original.is_inference()), torch.no_grad():
            if copy.shape != original.shape:
                original.data = copy.type(self.source)
            elif 0 not in original.stride():
                original.data.copy_(torch.where(copy != original.type(self.target), copy.type(self.source), original))


def _mark(tensor: torch.Tensor) -> tuple[int, int | None]:
    return compat.address(tensor), compat.tensor_version(tensor)
