"""The Trainer logs the mean so far in place of a loss that is not finite, and reads every loss to find out."""

from __future__ import annotations

import inspect
import re
from functools import cache
from types import CodeType
from typing import Any

import torch

from ...probe.core.patching import Function

# All that the loop does about such a loss. One that also skipped the update would need the true answer.
_CHECK = re.compile(
    r"\(torch\.isnan\(tr_loss_step\) or torch\.isinf\(tr_loss_step\)\)\s*\):\s*(?:#.*\s*)*"
    r"(?P<total>[\w.]+) (?:\+=|= (?P=total) \+) (?P=total) "
    r"/ \(1 \+ self\.state\.global_step - self\._globalstep_last_logged\)\s*"
    r"else:\s*(?:if (?P=total)\.device != tr_loss_step\.device:\s*raise ValueError\(\s*.*\s*\)\s*)?"
    r"(?P=total) (?:\+=|= (?P=total) \+) tr_loss_step\n"
)
_SUMS = (torch.Tensor.add, torch.Tensor.add_, torch.Tensor.__add__, torch.Tensor.__iadd__)


@cache
def has_known_check(loop: CodeType) -> bool:
    """And no other use of the step's loss."""
    try:
        others, checks = _CHECK.subn("", inspect.getsource(loop))
    except OSError:  # generated code
        return False
    return checks == 1 and others.count("tr_loss_step") == 1


class UnreadLoss(torch.Tensor):
    """Passes for finite. The choice between it and the mean is made on the device, as it is added to the total."""

    steps: int  # in the total

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        with torch._C.DisableTorchFunctionSubclass():
            if func in _SUMS:
                total, loss = args
                return func(total, torch.where(loss.isfinite(), loss, total / loss.steps))
            return func(*args, **(kwargs or {}))


def unread(loss: Any, trainer: Any) -> Any:
    if type(loss) is not torch.Tensor or loss.dim() or not trainer.args.logging_nan_inf_filter:
        return loss
    marked = loss.as_subclass(UnreadLoss)
    marked.steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
    return marked
