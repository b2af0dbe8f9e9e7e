"""Runs the real job under a recipe."""

from __future__ import annotations

from functools import cache
from typing import Any

from ..core.notices import suits, tell
from ..queued.adapter import remedy_module
from ..wire import RecipePlan
from . import devices, jitting
from .jitting import Call
from .program import program_of
from .variants import Variants, plan_for


def apply_recipe(recipe: RecipePlan) -> None:
    variants = Variants(cache(lambda problem: tell(f"{problem}. The job goes on as written there.")))
    variants.in_recipe = True
    variants.plan = plan_for(recipe.setting, [remedy_module(use.name, "jax") for use in recipe.setting.remedies])
    verdicts: list[bool] = []

    def handle(call: Call) -> Any:
        # Not before the first call, since asking for a device starts JAX, which the script may yet configure.
        if not verdicts:
            verdicts.append(suits(recipe, devices.describe(devices.device_of(call.leaves))))
        if not verdicts[0]:
            return call.run()
        call, jitted = variants.prepared(call, program_of(call))
        return call.run(jitted)

    jitting.install(handle)
