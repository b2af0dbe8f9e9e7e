"""The ways in which a traced graph can be run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...core.patching import Function
from ..gradients import differentiate, learns, like_sources


class Refused(Exception):
    """This graph cannot be run in that way, and so runs as it is."""


class Constants(list[Any]):
    """Cotangents that never change."""


class Run:
    """One forward pass. Its outputs belong to the script, and have no autograd history yet."""

    outputs: list[Any]
    gives_own_gradients = False  # none shares its memory with any other tensor

    def backward(self, cotangents: Sequence[Any], keep: bool) -> list[Any]:
        """A gradient or None for each input that requires one. With `keep`, it may be called again."""
        raise NotImplementedError


class Runner:
    """The base runs nothing itself. Remedies put theirs around it."""

    def __init__(self, function: Function, compilable: torch.fx.GraphModule) -> None:
        self.function = function  # takes the graph's inputs, and gives a sequence
        self.compilable = compilable  # the same, with only those replaced operators that a compiler may trace

    def start(self, inputs: Sequence[Any]) -> Run | None:
        """None leaves this call to the graph itself. It may raise `Refused`, before it has changed anything."""
        return None


class Direct(Run):
    """Calls a function on detached inputs, so that its own autograd graph stays out of the script's reach."""

    def __init__(self, function: Function, inputs: Sequence[Any]) -> None:
        stand_ins = list(map(_stand_in, inputs))
        self._sources = list(filter(learns, stand_ins))
        self._inner = list(function(*stand_ins))
        self.outputs = [value.detach() if needs_gradient(value) else value for value in self._inner]

    def backward(self, cotangents: Sequence[Any], keep: bool) -> list[Any]:
        return like_sources(self._sources, differentiate(self._inner, self._sources, cotangents, retain_graph=keep))


def _stand_in(value: Any) -> Any:
    """Compiled code counts an update of batch statistics as a write, which would spoil an earlier call's graph."""
    if learns(value):
        return value.detach().requires_grad_()
    return value.data if type(value) is torch.Tensor else value


def needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad
