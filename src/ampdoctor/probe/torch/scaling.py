"""Loss scaling: turns the script's GradScaler off where a policy needs none, and adds a scale where it does."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..core.frames import Site, user_site
from ..core.patching import Function, Patches
from ..core.policy import Policy
from . import compat
from .added_scale import AddedScale, Unscalable
from .tensors import tensors_in

# One overflow is ordinary. So many in a row mean that fp16 cannot hold this model's values.
_MOST_OVERFLOWS_IN_A_ROW = 2
_DISCARDED_SCALERS = 2


class Scaling:
    def __init__(self, patches: Patches, give_up: Callable[[str], None]) -> None:
        """`give_up` is told why fp16 cannot go on safely."""
        self.skipped = 0
        self.scaled_losses = 0
        self.remade_at: Site | None = None  # where the script uses a GradScaler that has replaced earlier ones
        self.is_needed = False  # the latest model call ran in fp16, with weights in fp32
        self.librarys_scale: Callable[[], float | None] = lambda: None
        self._policy, self._give_up = Policy(), give_up
        self._scripts: weakref.WeakSet[Any] = weakref.WeakSet()
        self._added = AddedScale(torch.autograd.grad, self._overflowed)
        self._passes = self._overflows = self._last_overflow = self._scalers_seen = 0
        patches.wrap(compat.scaler_class(), "scale", self._note_scaler)
        for name in ("state_dict", "load_state_dict"):
            patches.wrap(compat.scaler_class(), name, self._as_if_enabled)

    @property
    def script_scales(self) -> bool:
        return len(self._scripts) > 0

    def switch(self, policy: Policy, undo: Patches) -> None:
        self._policy = policy
        for scaler in self._scripts:
            compat.enable_scaler(scaler, policy.loss_scale != "off")
        if policy.loss_scale == "on":
            self._added.notice_hooks(undo)

    @property
    def scalers(self) -> list[Any]:
        return [scaler for scaler in self._scripts if scaler.is_enabled()]

    def scale(self) -> float | None:
        """The scale of the script's own GradScaler, or of apex. Reading it synchronises."""
        return next((float(scaler.get_scale()) for scaler in self.scalers), None) or self.librarys_scale()

    def backward(
        self,
        backward: Function,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        grad_variables: Any = None,
        inputs: Any = None,
    ) -> None:
        """Stands in for `torch.autograd.backward`."""
        if self._adds_scale():
            try:
                seeds = grad_variables if grad_tensors is None else grad_tensors
                losses, seeds, only = _as_lists(tensors, seeds, inputs, create_graph)
                return self._added.backward(backward, losses, seeds, bool(retain_graph), only)
            except Unscalable as reason:
                self._give_up(f"{reason}, which rules out a hidden loss scale")
        backward(tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs)

    def grad(self, grad: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `torch.autograd.grad`."""
        if self._adds_scale():
            options = dict(zip(("grad_outputs", "retain_graph", "create_graph"), args), **kwargs)
            seeds, retain = options.pop("grad_outputs", None), options.pop("retain_graph", None)
            allows_unused = options.pop("allow_unused", False)
            try:
                losses, seeds, only = _as_lists(outputs, seeds, inputs, any(options.values()) or len(args) > 3)
                found = self._added.grad(losses, seeds, bool(retain), only)
            except Unscalable as reason:
                self._give_up(f"{reason}, which rules out a hidden loss scale")
            else:
                if not allows_unused and any(gradient is None for gradient in found):
                    raise RuntimeError("A differentiated Tensor appears to not have been used in the graph.")
                return tuple(found)
        return grad(outputs, inputs, *args, **kwargs)

    def note_unscaled_pass(self) -> None:
        if self._adds_scale():
            self._give_up("the backward pass is inside the model's call, which rules out a hidden loss scale")

    def _adds_scale(self) -> bool:
        self._passes += 1
        return self.is_needed and self._policy.loss_scale == "on" and not self.script_scales

    def _overflowed(self) -> None:
        self.skipped += 1
        self._overflows = self._overflows + 1 if self._last_overflow == self._passes - 1 else 1
        self._last_overflow = self._passes
        if self._overflows >= _MOST_OVERFLOWS_IN_A_ROW:
            self._give_up("its gradients are not finite")

    def _note_scaler(self, scale: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and scaler not in self._scripts:
            self._scripts.add(scaler)
            self._scalers_seen += 1
            if self._scalers_seen - len(self._scripts) >= _DISCARDED_SCALERS:
                self.remade_at = user_site()
            compat.enable_scaler(scaler, self._policy.loss_scale != "off")
        self.scaled_losses += 1
        return scale(scaler, *args, **kwargs)

    def _as_if_enabled(self, method: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """A disabled scaler saves an empty state, and refuses to load one."""
        if scaler not in self._scripts or scaler.is_enabled():
            return method(scaler, *args, **kwargs)
        compat.enable_scaler(scaler, True)
        try:
            return method(scaler, *args, **kwargs)
        finally:
            compat.enable_scaler(scaler, False)


def _as_lists(outputs: Any, seeds: Any, inputs: Any, is_unusual: bool) -> tuple[list[Any], list[Any], list[Any]]:
    if is_unusual:
        raise Unscalable("the script takes a gradient of a gradient, or batches of gradients")
    losses, only = _listed(outputs), [] if inputs is None else _listed(inputs)
    seeds = [None] * len(losses) if seeds is None else _listed(seeds)
    if len(tensors_in(losses + only)) != len(losses + only) or len(seeds) != len(losses):
        raise Unscalable("the script differentiates something other than tensors")
    if any(seed is None and loss.numel() != 1 for loss, seed in zip(losses, seeds)):
        raise Unscalable("a loss is no single number")
    return losses, seeds, only


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]
