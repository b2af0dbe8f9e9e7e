from __future__ import annotations

import copy
import sys
from collections import UserDict
from typing import Any

import torch

from ...probe.core.patching import Function, Patches
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tensors import is_plain
from ..spec import NoOptions
from .logged_loss import has_known_check, unread
from .walks import shorten_walks

DEVICES = ("cuda",)
# A larger batch takes a notable time to copy.
_LARGEST_BYTES = 2**20


def _classes_with_a_step() -> set[type]:
    """The Trainer, and the subclasses and mixins that have a `training_step` of their own."""
    trainers = [module.Trainer] if (module := sys.modules.get("transformers.trainer")) else []
    for kind in trainers:
        trainers += kind.__subclasses__()
    return {base for kind in trainers for base in kind.__mro__ if "training_step" in vars(base)}


class Implementation(Remedy[NoOptions]):
    acts_on_calls = False

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        return Obstacles(None if _classes_with_a_step() else "the script has no Hugging Face Trainer")

    def set_up(self) -> None:
        self._wrapped: set[type] = set()

    def activate(self, undo: Patches) -> None:
        undo.callback(self._wrapped.clear)

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        for kind in _classes_with_a_step() - self._wrapped:
            if not self._wrapped:
                undo.wrap(sys.modules.get("accelerate.data_loader"), "send_to_device", _upload)
                shorten_walks(undo)
            self._wrapped.add(kind)
            undo.wrap(kind, "training_step", self._training_step)

    def _training_step(self, step: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss, caller = step(trainer, *args, **kwargs), sys._getframe(2).f_code
        if "logging_nan_inf_filter" in caller.co_names:
            if has_known_check(caller):
                return unread(loss, trainer)
            self.pass_over("this Trainer checks its loss in a way that ampdoctor does not know")
        return loss


def _upload(send: Function, batch: Any, device: Any, non_blocking: bool = False, **rest: Any) -> Any:
    """From a copy, since a collator may fill the same pinned tensor again while the upload is still queued."""
    if non_blocking or torch.device(device).type not in DEVICES or not _is_small(batch):
        return send(batch, device, non_blocking=non_blocking, **rest)
    pinned = copy.copy(batch)
    pinned.update({name: tensor.clone().pin_memory() for name, tensor in batch.items()})
    return send(pinned, device, non_blocking=True, **rest)


def _is_small(batch: Any) -> bool:
    if not (type(batch) is dict or isinstance(batch, UserDict)):
        return False
    values = batch.values()
    are_plain = all(type(each) is torch.Tensor and each.is_cpu and is_plain(each) for each in values)
    return are_plain and sum(each.numel() * each.element_size() for each in values) < _LARGEST_BYTES
