from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch

from .. import private
from ..patching import Function, Patches
from ..tensors import weights_of
from . import Remedy

ABOUT = {
    "title": "fused optimizer",
    "does": "Switches a live Adam, AdamW or SGD to `fused=True`: one kernel for the whole update, and no "
    "synchronisation in GradScaler.",
    "applies": "The optimizer is one of those and is not fused yet.",
    "numbers": "The same update, rounded differently. Saved optimizer state has `fused=True` in its groups.",
    "options": {},
}

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_FUSABLE = (*_ADAMS, torch.optim.SGD)
_KIND = attrgetter("dtype", "device")


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        undo.wrap(torch.optim.Optimizer, "zero_grad", _zero_grad)

    def before_update(self, optimizer: Any, undo: Patches) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate's wrapper
        # Checked on every step, since load_state_dict brings the old groups back.
        if all(group.get("fused") for group in optimizer.param_groups):
            return
        weights = weights_of(optimizer)
        has_kernels = all(map(private.can_fuse_updates, {weight.device.type for weight in weights}))
        if type(optimizer) not in _FUSABLE or "fused" not in optimizer.defaults or not has_kernels:
            self.problem = f"{type(optimizer).__name__} has no fused form in this torch"
        elif any(not w.is_floating_point() or (w.grad is not None and w.grad.is_sparse) for w in weights):
            self.problem = "sparse gradients and complex weights have no fused update"
        else:
            undo.callback(
                _switch, optimizer, [(group.get("fused"), group.get("foreach")) for group in optimizer.param_groups]
            )
            _switch(optimizer, [(True, None)] * len(optimizer.param_groups))

    def update(self, optimizer: Any) -> bool:
        """Calls Adam's kernel directly, since the Python around it takes longer than a small model's whole step."""
        if self.problem or type(optimizer) not in _ADAMS or not private.can_skip_adam_step(optimizer):
            return False
        batches = [_plain_batch(optimizer, group) for group in optimizer.param_groups]
        if any(batch is None for batch in batches):
            return False
        with torch.no_grad():
            for group, batch in zip(optimizer.param_groups, batches):
                if batch and batch[0]:
                    decoupled = group.get("decoupled_weight_decay", type(optimizer) is torch.optim.AdamW)
                    private.fused_adam(*batch, group, decoupled)
        return True


def _zero_grad(zero_grad: Function, optimizer: Any, set_to_none: bool = True) -> None:
    """torch's own spends longer on telling the profiler and the compiler than on the work."""
    if not set_to_none or private.is_compiling():
        zero_grad(optimizer, set_to_none)
        return
    for weight in weights_of(optimizer):
        weight.grad = None


def _plain_batch(optimizer: Any, group: dict[str, Any]) -> tuple[list[Any], list[Any]] | None:
    """The weights to update, and their states. None for anything unusual, which is left to `step`."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    states = list(map(optimizer.state.get, weights))
    is_plain = set(map(type, weights)) <= {torch.nn.Parameter} and len(set(map(_KIND, weights))) < 2 and all(states)
    has_numbers = not any(map(torch.is_tensor, (group["lr"], *group["betas"])))
    is_usual = group["fused"] and not (group["amsgrad"] or group["differentiable"])
    return (weights, states) if is_plain and has_numbers and is_usual else None


def _switch(optimizer: Any, modes: list[tuple[bool | None, bool | None]]) -> None:
    for group, (fused, foreach) in zip(optimizer.param_groups, modes):
        group["fused"], group["foreach"] = fused, foreach
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].to(weight.device if fused or group.get("capturable") else "cpu")
    # Fused SGD mishandles a first step that GradScaler skips, so it keeps the scaler's own check.
    private.let_optimizer_unscale(
        optimizer, all(fused for fused, _ in modes) and not isinstance(optimizer, torch.optim.SGD)
    )
