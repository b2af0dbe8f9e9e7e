"""Changes that act from outside the script, one to a file.

Each file has a `Remedy` subclass named `Implementation`, and a literal `ABOUT` that ampdoctor reads without
importing torch. The remedy `channels-last` lives in channels_last.py.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import torch

from ..patching import Function, Patches

if TYPE_CHECKING:
    from ..job import Job


class Remedy:
    """A remedy is activated and undone at step boundaries, many times over. Changes go through `undo`."""

    order = 0  # wrappers with a higher order go around those with a lower

    def __init__(self, job: Job, options: dict[str, Any]) -> None:
        self.job, self.options = job, options
        self.problem: str | None = None  # why it could not act
        self._prepared: set[int] = set()
        self.set_up()

    def set_up(self) -> None:
        """Makes the state that outlives an activation."""

    def activate(self, undo: Patches) -> None: ...

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        """Called before a model's first call in each activation."""

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        if id(model) not in self._prepared:
            self._prepared.add(id(model))
            undo.callback(self._prepared.discard, id(model))
            self.prepare(model, undo)

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        return call

    def before_update(self, optimizer: Any, undo: Patches) -> None: ...

    def update(self, optimizer: Any) -> bool:
        """True when it has made the update, in place of the optimizer's `step`."""
        return False

    def wrap_loader(self, fetch: Function) -> Function:
        return fetch

    def stores_weights(self, model: torch.nn.Module) -> bool:
        """True when the model's half weights are this remedy's doing, and not the script's."""
        return False

    def shadowed_bytes(self) -> int:
        """Device memory that is held only so that the remedy can be undone."""
        return 0


def create(specifications: list[dict[str, Any]], job: Job) -> list[Remedy]:
    remedies: list[Remedy] = [_module(each).Implementation(job, each.get("options", {})) for each in specifications]
    return sorted(remedies, key=lambda remedy: remedy.order)


def moving_to_gpu(specifications: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [each for each in specifications if _module(each).ABOUT.get("moves_to_gpu")]


def _module(specification: dict[str, Any]) -> Any:
    return importlib.import_module(f".{specification['name'].replace('-', '_')}", __name__)
