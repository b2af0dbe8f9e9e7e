"""Runs a model call under a precision policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..core.patching import ByIdentity, Function, Patches
from ..core.policy import Policy
from . import compat, copies, outputs, tf32
from .autocasting import Autocasting, own_autocast
from .models import Model, Registry
from .recasting import Recasting
from .scaling import Scaling
from .switches import AutocastSwitches
from .tensors import DTYPES, HALF, map_tensors, widen


class Precision:
    def __init__(
        self, patches: Patches, registry: Registry, in_model: Callable[[], bool], give_up: Callable[[str], None]
    ) -> None:
        """`give_up` is told why the policy cannot be kept safely."""
        self.policy = Policy()
        self.autocasting = Autocasting(patches, in_model)
        self.recasting = Recasting(registry.optimizers, in_model)
        self.scaling = Scaling(patches, self._cannot_scale)
        self.tf32 = tf32.Switch()
        self.lent: copies.Copies | None = None  # those that the latest call with gradients ran on
        self.turned_off = False  # the script has called a model with autocast turned off
        self.adds_autocast = True  # to the current call. Small ones, as in rollouts, would get slower by it
        self.outputs_in = torch.float32  # what the code around the model was written for
        self.recasts_in_place = False  # under a recipe too
        self.recasts_all = False  # the loss too, at the risk that it meets a tensor in the script's dtype
        self.switches = AutocastSwitches()
        self._turned_off_everywhere, self._is_flipped = True, False
        self._give_up, self._optimizers = give_up, registry.optimizers
        self._copies: ByIdentity[copies.Copies] = ByIdentity()
        self._undo = Patches()

    def switch(self, policy: Policy, device: str) -> None:
        self._undo.close()
        self.recasting.undo()
        self._copies.clear()
        self.policy = policy
        self.autocasting.switch(policy.compute)
        if policy.compute:
            outputs.forward_hooks(self._undo)
        self.scaling.switch(policy, self._undo)
        self.hold_flags(device)

    def hold_flags(self, device: str) -> None:
        self.tf32.hold(self.policy) if device == "cuda" else self.tf32.hold_cpu(self.policy)

    def note_call(self, device: str, model: Model, requested: torch.dtype | None) -> None:
        is_off = self.autocasting.is_turned_off(device)
        if is_off or requested:
            call = model.name, model.size, torch.is_grad_enabled()
            self.switches.note_call(call, not is_off)
            self._is_flipped = self.switches.is_flipped(call)
        self.turned_off = self.turned_off or is_off
        self._turned_off_everywhere = self._turned_off_everywhere and is_off

    def is_the_scripts_own(self, weights: torch.dtype, requested: torch.dtype | None) -> bool:
        """Whether the script's own autocast is this policy already. A timed step then pays next to nothing."""
        if weights is not torch.float32 or len(self.autocasting.asked) != 1:
            return False
        self.scaling.is_needed, self.autocasting.is_added = requested is torch.float16, False
        return requested is not None and requested is DTYPES.get(self.policy.compute or "")

    def only_adds(self, weights: torch.dtype) -> bool:
        """Whether the policy would do nothing to a call but add autocast."""
        return weights is torch.float32 and not self.autocasting.asked

    def uses_copies(self, module: torch.nn.Module) -> bool:
        return module in self._copies

    def run(
        self, model: Model, module: torch.nn.Module, device: str, trains: bool, call: Function, args: Any, kwargs: Any
    ) -> Any:
        self.hold_flags(device)
        stored = torch.float32 if model.weight is None else self.recasting.scripts_dtype(module, model.weight.dtype)
        target = DTYPES[self.policy.parameters] if stored in HALF and self.policy.parameters else torch.float32
        if stored is not torch.float32:
            now = stored if self.policy.compute is None else target
            args, kwargs = self.recasting.as_the_script_makes(module, (args, kwargs), stored, now)
        if torch.is_grad_enabled():
            self.lent = None
        if self.policy.compute is None:
            return call(*args, **kwargs)
        wanted = DTYPES[self.policy.compute]
        if stored != target and stored in (*HALF, torch.float64):
            recast = self._recast(model, module, stored, target, trains, call)
            if recast is None:
                return call(*args, **kwargs)
            call = recast
        # A variant with weights in fp16 stands for a script that casts them, which no GradScaler accepts.
        self.scaling.is_needed = (
            wanted is torch.float16 and stored is not wanted and (stored not in HALF or self.policy.masters)
        )
        if stored in HALF:
            return call(*args, **kwargs)
        return self._run_under_autocast(wanted, device, call, args, kwargs)

    def _run_under_autocast(self, wanted: torch.dtype, device: str, call: Function, args: Any, kwargs: Any) -> Any:
        autocasting = self.autocasting
        if wanted not in HALF and autocasting.asked:
            # Autocast let the script feed half tensors to fp32 weights.
            args, kwargs = map_tensors(widen, (args, kwargs))
        for _, asked in autocasting.asked:
            if asked is not wanted:
                self.recasting.redirect_casts(asked, wanted)
        is_left_alone = not self.adds_autocast or wanted not in HALF or compat.autocast_dtype(device) is wanted
        if is_left_alone or self._stays_in_fp32(device):
            return call(*args, **kwargs)
        autocasting.is_added = True
        with own_autocast(device, wanted):
            return outputs.cast_outputs(call(*args, **kwargs), HALF, self.outputs_in)

    def _stays_in_fp32(self, device: str) -> bool:
        is_never_on = self._turned_off_everywhere and not self.autocasting.asked
        is_a_switch = (is_never_on or self._is_flipped) and not self.policy.keeps_autocast_off
        return self.autocasting.is_turned_off(device) and not is_a_switch and self.outputs_in is torch.float32

    def _recast(
        self,
        model: Model,
        module: torch.nn.Module,
        source: torch.dtype,
        target: torch.dtype,
        trains: bool,
        call: Function,
    ) -> Function | None:
        if (self.recasts_in_place or not self.policy.masters) and not model.has_gradient_hooks:
            # In training the script's targets must keep their dtype, so only casts inside the model change.
            self.recasting.cast_in_place(module, source, target, everywhere=self.recasts_all or not trains)
            may_train = trains or (torch.is_grad_enabled() and bool(self._optimizers()))  # in its first step too
            return self.recasting.with_inputs_cast(
                call, source, target, may_train and not self.recasts_all, caches=True
            )
        lent = self._copies.get(module)
        if lent is None or lent.source is not source:
            if reason := copies.obstacle(module, source):
                self._give_up(reason)
                return None
            if not self._copies:
                copies.notice_foreach_writes(self._undo)
            lent = self._copies[module] = copies.Copies(source, target)
            self.recasting.redirect_casts(source, target)
        if torch.is_grad_enabled():
            self.lent = lent

        def on_copies(*args: Any, **kwargs: Any) -> Any:
            with Patches() as scope:
                lent.lend(scope)
                return call(*args, **kwargs)

        return self.recasting.with_inputs_cast(on_copies, source, target, casts_back=True, caches=False)

    def _cannot_scale(self, reason: str) -> None:
        """A variant is only timed and inspected, so it goes on without a scale."""
        if self.policy.masters:
            self._give_up(reason)
