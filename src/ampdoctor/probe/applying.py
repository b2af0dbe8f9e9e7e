"""Runs the real job under a recipe: no measuring and no file guard."""

from __future__ import annotations

import sys
from typing import Any

import torch

from . import hooks
from .job import AS_WRITTEN, Job, Listener
from .models import Model

_applied: list[Job] = []


class _Notices(Listener):
    """Says where the recipe does not suit the job.

    It looks at the device on the first model call, since asking earlier would start CUDA before a fork.
    """

    def __init__(self, recipe: dict[str, Any]) -> None:
        self.job = Job(self, measuring=False)
        self._recipe: dict[str, Any] | None = recipe
        self._told: set[str] = set()

    def stepped_aside(self, name: str, reason: str) -> None:
        if name not in self._told:
            self._told.add(name)
            _tell(f"{name} steps aside, since {reason}. The job goes on as written there, without that gain.")

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None:
        recipe, self._recipe = self._recipe, None
        if recipe is None:
            return
        device, setting, tuned_on = self.job.device, recipe["setting"], recipe["device"]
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
    withdraw_recipe()
    job = _Notices(recipe).job
    _applied.append(job)
    hooks.install(job, late=True)
    job.switch(recipe["setting"])


def withdraw_recipe() -> None:
    if _applied:
        _applied[0].switch(AS_WRITTEN)
        _applied.pop().patches.close()
