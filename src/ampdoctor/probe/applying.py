"""Runs the real job under a recipe: no measuring and no file guard."""

from __future__ import annotations

import sys
from typing import Any

import torch

from . import hooks
from .job import AS_WRITTEN, Job, Listener
from .models import Model
from .remedies import moving_to_gpu

_applied: list[Job] = []


class _Notices(Listener):
    """Says where the recipe does not suit the job.

    It looks at the device on the first model call, since asking earlier would start CUDA before a fork.
    """

    def __init__(self, recipe: dict[str, Any]) -> None:
        self.job = Job(self, measuring=False)
        self._recipe: dict[str, Any] | None = recipe
        self._told: set[str] = set()

    def after_model(self, model: Model, style: tuple[Any, ...]) -> None:
        for remedy in self.job.remedies:
            if remedy.problem:
                self._tell_once(f"going on without one remedy of the recipe, since {remedy.problem}.")

    def remedy_paused(self, reason: str) -> None:
        self._tell_once(f"{reason}. The job stays right, and loses that part of the recipe's gain.")

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            _tell(message)

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None:
        recipe, self._recipe = self._recipe, None
        if recipe is None:
            return
        device, setting, tuned_on = self.job.device, recipe["setting"], recipe["device"]
        if moving_to_gpu(setting["remedies"]) and torch.cuda.is_available():
            device = "cuda"
        name = torch.cuda.get_device_name() if device == "cuda" else device
        kind = "rocm" if device == "cuda" and torch.version.hip else device
        lacks_bf16 = kind == "cuda" and setting["precision"] == "bf16" and torch.cuda.get_device_capability() < (8, 0)
        if (tuned_on["kind"] and kind != tuned_on["kind"]) or lacks_bf16:
            _tell(
                f"the recipe was tuned on {tuned_on['name']} and does not suit {name}. Running the script as written."
            )
            self.job.switch(AS_WRITTEN)
        elif device == "cuda" and tuned_on["name"] and name != tuned_on["name"]:
            _tell(
                f"the recipe was tuned on {tuned_on['name']}, and may gain less on {name}. Run `ampdoctor tune` here."
            )


def _tell(message: str) -> None:
    print(f"ampdoctor: {message}", file=sys.stderr, flush=True)


def apply_recipe(recipe: dict[str, Any]) -> None:
    """A second recipe replaces the first."""
    if _applied:
        _applied[0].switch(AS_WRITTEN)
        _applied.pop().patches.close()
    job = _Notices(recipe).job
    _applied.append(job)
    hooks.install(job, late=True)
    job.switch(recipe["setting"])
