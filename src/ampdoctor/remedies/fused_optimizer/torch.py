from __future__ import annotations

from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tensors import weights_of
from ..spec import NoOptions
from .preconditions import ADAMS, Update, edit_obstacle, layout_obstacle, settings_obstacle
from .recorded import RecordedUpdate
from .spec import FUSABLE

_KIND = attrgetter("dtype", "device")
_RECORDED_AT = (5, 12, 100, 1000)


class Implementation(Remedy[NoOptions]):
    acts_on_calls = False

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        optimizers = [each for each in job.registry.optimizers() if type(each).__name__ in FUSABLE]
        found = [
            settings_obstacle(each, group) or layout_obstacle(Update(each, group, group["params"]))
            for each in optimizers
            for group in each.param_groups
        ]
        reason = next(filter(None, found), None)
        return Obstacles(reason, reason or next(filter(None, map(edit_obstacle, optimizers)), None))

    def set_up(self) -> None:
        # The fused kernel counts Adam's steps on the device, and the usual one on the host.
        self._counts_on_device: ByIdentity[bool] = ByIdentity()
        self._vetted: ByIdentity[_Vetted] = ByIdentity()

    def activate(self, undo: Patches) -> None:
        undo.wrap(torch.optim.Optimizer, "zero_grad", _zero_grad)
        for name in ("state_dict", "__getstate__"):
            undo.wrap(torch.optim.Optimizer, name, self._as_written)
        undo.callback(self._count_all_on_host)

    def replay_update(self, optimizer: Any) -> bool:
        known = self._vetted.get(optimizer)
        if known and known.recorded and known.recorded.holds(optimizer) and not compat.has_step_hooks(optimizer):
            known.recorded.replay(optimizer)
            return True
        return False

    def enter_update(self, optimizer: Any, scope: Patches, by_scaler: bool) -> Function | None:
        wrapper, optimizer = optimizer, getattr(optimizer, "optimizer", optimizer)
        groups = [group for group in optimizer.param_groups if not group.get("fused")]
        if len(groups) < len(optimizer.param_groups):
            return None
        reason = next(filter(None, (settings_obstacle(optimizer, group) for group in groups)), None)
        updates = [] if reason else [Update(optimizer, group, _with_gradients(group)) for group in groups]
        vetted = self._vetted.get(optimizer)
        if vetted is None or not vetted.covers(updates):
            vetted, reason = None, reason or next(filter(None, map(layout_obstacle, updates)), None)
        if wrapper is not optimizer and not type(wrapper).__module__.startswith(
            ("accelerate", "lightning", "pytorch_")
        ):
            reason = f"{type(wrapper).__name__} may change the gradients before it updates"
        if reason or compat.has_step_hooks(optimizer):
            self._count_on_host(optimizer)
            self.pass_over(reason or "the optimizer has hooks, which may change the gradients")
            return None
        is_adam = type(optimizer) in ADAMS
        if vetted is None:
            if is_adam:
                self._count_on_device(optimizer, updates)
            vetted = self._vetted[optimizer] = _Vetted(updates)
        if is_adam and not by_scaler and wrapper is optimizer and vetted.suits_kernel:
            update = partial(_update_directly, optimizer, updates)
            if self.job.replays_updates:
                vetted.consider_recording(optimizer, update)
            return partial(update, [group["lr"] for group in groups])
        for group in groups:
            scope.callback(group.update, fused=group.get("fused"), foreach=group.get("foreach"))
            group.update(fused=True, foreach=None)
        # Fused SGD mishandles a skipped first step. And a wrapper of `step` would take a skipped one for an update.
        if by_scaler and is_adam and not _watches_steps(optimizer):
            compat.let_optimizer_unscale(optimizer, scope)
        return None

    def _count_on_device(self, optimizer: Any, updates: list[Update]) -> None:
        self._counts_on_device[optimizer] = True
        for update in updates:
            for weight, state in zip(update.weights, update.states):
                if state and state["step"].is_cpu and not weight.is_cpu:
                    state["step"] = state["step"].to(weight.device, torch.float32)
            update.count_anew()

    def _count_all_on_host(self) -> None:
        for optimizer, _ in self._counts_on_device.items():
            self._count_on_host(optimizer)

    def _count_on_host(self, optimizer: Any) -> None:
        if optimizer in self._counts_on_device:
            self._counts_on_device.discard(optimizer)
            for state in optimizer.state.values():
                if isinstance(state.get("step"), torch.Tensor):
                    state["step"] = state["step"].cpu()

    def _as_written(self, method: Function, optimizer: Any) -> Any:
        self._count_on_host(optimizer)
        return method(optimizer)


def _watches_steps(optimizer: Any) -> bool:
    """A scheduler's wrapper only notes the order of calls."""
    step = vars(optimizer).get("step")
    return step is not None and not hasattr(step, "_wrapped_by_lr_sched") and not hasattr(step, "_with_counter")


class _Vetted:
    """Updates that have passed. Vetting each anew would take longer than a small model's replay."""

    def __init__(self, updates: list[Update]) -> None:
        self._guards = [compat.layout_guard(update.tensors()) for update in updates]
        self._sizes = list(map(_size, updates))
        self.suits_kernel = compat.has_fused_adam_kernel() and all(map(_suits_kernel, updates))
        self.recorded: RecordedUpdate | None = None
        self._direct_updates = 0

    def consider_recording(self, optimizer: Any, update: Function) -> None:
        """A few times, since the gradients only come to rest in one place once their backward pass is replayed."""
        self._direct_updates += 1
        if self._direct_updates in _RECORDED_AT and RecordedUpdate.suits(optimizer):
            with suppress(RuntimeError):  # it goes on without
                self.recorded = RecordedUpdate(optimizer, update)

    def covers(self, updates: list[Update]) -> bool:
        is_as_large = list(map(_size, updates)) == self._sizes
        return is_as_large and all(guard(*update.tensors()) for guard, update in zip(self._guards, updates))


def _size(update: Update) -> tuple[int, int]:
    return len(update.weights), len(update.moments)


def _with_gradients(group: dict[str, Any]) -> list[torch.Tensor]:
    return [weight for weight in group["params"] if weight.grad is not None]


def _suits_kernel(update: Update) -> bool:
    return not update.group.get("amsgrad") and all(update.states) and len(set(map(_KIND, update.weights))) < 2


def _update_directly(optimizer: Any, updates: list[Update], rates: list[Any]) -> None:
    """Calls Adam's kernel, since the Python around it takes longer than a small model's whole step."""
    with torch.no_grad():
        for each, rate in zip(updates, rates):
            if each.weights:
                decoupled = each.group.get("decoupled_weight_decay", type(optimizer) is torch.optim.AdamW)
                compat.fused_adam(
                    [each.weights, each.gradients, *each.moments], each.counts, {**each.group, "lr": rate}, decoupled
                )


def _zero_grad(zero_grad: Function, optimizer: Any, set_to_none: bool = True) -> None:
    """torch's own spends longer on telling the profiler and the compiler than on the work."""
    if not set_to_none or compat.is_compiling():
        zero_grad(optimizer, set_to_none)
        return
    for weight in weights_of(optimizer):
        weight.grad = None
