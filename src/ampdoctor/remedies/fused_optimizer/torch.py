from __future__ import annotations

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
from .preconditions import ADAMS, edit_obstacle, states_of, update_obstacle
from .spec import FUSABLE

_KIND = attrgetter("dtype", "device")


class Implementation(Remedy[NoOptions]):
    acts_on_calls = False

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        optimizers = [each for each in job.registry.optimizers() if type(each).__name__ in FUSABLE]
        groups = [(each, group, group["params"]) for each in optimizers for group in each.param_groups]
        found = [update_obstacle(each, group, weights, states_of(each, weights)) for each, group, weights in groups]
        reason = next(filter(None, found), None)
        return Obstacles(reason, reason or next(filter(None, map(edit_obstacle, optimizers)), None))

    def set_up(self) -> None:
        # The fused kernel counts Adam's steps on the device, and the usual one on the host.
        self._counts_on_device: ByIdentity[bool] = ByIdentity()

    def activate(self, undo: Patches) -> None:
        undo.wrap(torch.optim.Optimizer, "zero_grad", _zero_grad)
        for name in ("state_dict", "__getstate__"):
            undo.wrap(torch.optim.Optimizer, name, self._as_written)
        undo.callback(self._count_all_on_host)

    def enter_update(self, optimizer: Any, scope: Patches, by_scaler: bool) -> Function | None:
        wrapper, optimizer = optimizer, getattr(optimizer, "optimizer", optimizer)
        groups = [group for group in optimizer.param_groups if not group.get("fused")]
        if len(groups) < len(optimizer.param_groups):
            return None
        batches = [[weight for weight in group["params"] if weight.grad is not None] for group in groups]
        states = [states_of(optimizer, weights) for weights in batches]
        reason = next(filter(None, map(partial(update_obstacle, optimizer), groups, batches, states)), None)
        if wrapper is not optimizer and not type(wrapper).__module__.startswith(
            ("accelerate", "lightning", "pytorch_")
        ):
            reason = f"{type(wrapper).__name__} may change the gradients before it updates"
        if reason or compat.has_step_hooks(optimizer):
            self._count_on_host(optimizer)
            self.pass_over(reason or "the optimizer has hooks, which may change the gradients")
            return None
        is_adam = type(optimizer) in ADAMS
        if is_adam:
            self._count_on_device(optimizer, batches, states)
        if is_adam and not by_scaler and wrapper is optimizer and all(map(_suits_kernel, groups, batches, states)):
            return partial(_update_directly, optimizer, batches, states)
        for group in groups:
            scope.callback(group.update, fused=group.get("fused"), foreach=group.get("foreach"))
            group.update(fused=True, foreach=None)
        # Fused SGD mishandles a skipped first step. And a wrapper of `step` would take a skipped one for an update.
        if by_scaler and is_adam and not _watches_steps(optimizer):
            compat.let_optimizer_unscale(optimizer, scope)
        return None

    def _count_on_device(self, optimizer: Any, batches: list[list[torch.Tensor]], states: list[list[Any]]) -> None:
        self._counts_on_device[optimizer] = True
        for weights, group_states in zip(batches, states):
            for weight, state in zip(weights, group_states):
                if state and state["step"].is_cpu and not weight.is_cpu:
                    state["step"] = state["step"].to(weight.device, torch.float32)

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


def _suits_kernel(group: dict[str, Any], weights: list[torch.Tensor], states: list[Any]) -> bool:
    return compat.has_fused_adam_kernel() and not group["amsgrad"] and all(states) and len(set(map(_KIND, weights))) < 2


def _update_directly(optimizer: Any, batches: list[list[torch.Tensor]], states: list[list[Any]]) -> None:
    """Calls Adam's kernel, since the Python around it takes longer than a small model's whole step."""
    with torch.no_grad():
        for group, weights, group_states in zip(optimizer.param_groups, batches, states):
            if weights:
                decoupled = group.get("decoupled_weight_decay", type(optimizer) is torch.optim.AdamW)
                compat.fused_adam(weights, group_states, group, decoupled)


def _zero_grad(zero_grad: Function, optimizer: Any, set_to_none: bool = True) -> None:
    """torch's own spends longer on telling the profiler and the compiler than on the work."""
    if not set_to_none or compat.is_compiling():
        zero_grad(optimizer, set_to_none)
        return
    for weight in weights_of(optimizer):
        weight.grad = None
