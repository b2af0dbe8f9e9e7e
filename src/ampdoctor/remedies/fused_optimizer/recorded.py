"""Adam's fused update as a CUDA graph. Passing the kernel its tensors takes longer than a small model's step."""

from __future__ import annotations

from itertools import chain, compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any

import torch

from ...probe.core.patching import Function
from ...probe.torch import compat
from ..cuda_graphs.recorder import Recorder

_GRADIENT, _STATE = attrgetter("grad"), itemgetter("step", "exp_avg", "exp_avg_sq")
_CHANGING = {"params": None, "lr": None}
_address = torch.Tensor.data_ptr


class RecordedUpdate:
    """It holds while the same memory is to be updated with the same settings. The learning rate may change."""

    def __init__(self, optimizer: Any, update: Function) -> None:
        """`update` is given each group's learning rate, as a tensor."""
        tensors = _tensors_of(optimizer)
        self._are_alike, self._addresses = compat.layout_guard(tensors), list(map(_address, tensors))
        self._settings = _settings_of(optimizer)
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self._on_device = [tensors[0].new_tensor(rate, dtype=torch.float32) for rate in self._rates]
        self._replay, _ = Recorder(tensors[0].device).record(lambda: update(self._on_device))

    @staticmethod
    def suits(optimizer: Any) -> bool:
        devices = {tensor.device for tensor in _tensors_of(optimizer)}
        return len(devices) == 1 and Recorder.suits(devices.pop().type)

    def holds(self, optimizer: Any) -> bool:
        if any(type(group["lr"]) not in (float, int) for group in optimizer.param_groups):
            return False
        try:
            tensors = _tensors_of(optimizer)
            is_same = self._are_alike(*tensors) and _settings_of(optimizer) == self._settings
            return is_same and list(map(_address, tensors)) == self._addresses
        except (TypeError, KeyError, ValueError, RuntimeError):  # a state is gone, or a setting is a tensor now
            return False

    def replay(self, optimizer: Any) -> None:
        for at, group in enumerate(optimizer.param_groups):
            if group["lr"] != self._rates[at]:
                self._rates[at] = group["lr"]
                self._on_device[at].fill_(group["lr"])
        self._replay()


def _tensors_of(optimizer: Any) -> list[Any]:
    """Looking each weight's state up would take longer than all the rest."""
    tensors: list[Any] = []
    for group in optimizer.param_groups:
        weights = group["params"]
        gradients = list(map(_GRADIENT, weights))
        learning = list(map(is_not, gradients, repeat(None)))
        tensors += [*compress(weights, learning), *compress(gradients, learning)]
    return [*tensors, *chain.from_iterable(map(_STATE, filter(None, optimizer.state.values())))]


def _settings_of(optimizer: Any) -> list[Any]:
    groups = [
        (len(each["params"]), {**each, **_CHANGING, "betas": (*each["betas"],)}) for each in optimizer.param_groups
    ]
    return [groups, list(map(id, optimizer.state))]
