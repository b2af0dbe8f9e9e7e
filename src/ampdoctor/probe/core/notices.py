"""What ampdoctor says inside a real job."""

from __future__ import annotations

import sys

from ..wire import Device, RecipePlan


def tell(message: str) -> None:
    print(f"ampdoctor: {message}", file=sys.stderr, flush=True)


def suits(recipe: RecipePlan, device: Device) -> bool:
    """It says so if the recipe was tuned on another device."""
    is_gpu = device.kind in ("cuda", "rocm")
    name, tuned_on = device.name if is_gpu else device.kind, recipe.device_name
    lacks_bf16 = device.kind == "cuda" and recipe.setting.precision == "bf16" and (device.capability or ()) < (8, 0)
    if (recipe.device_kind and device.kind != recipe.device_kind) or lacks_bf16:
        tell(f"the recipe was tuned on {tuned_on} and does not suit {name}. Running the script as written.")
        return False
    if is_gpu and tuned_on and name != tuned_on:
        tell(f"the recipe was tuned on {tuned_on}, and may gain less on {name}. Run `ampdoctor tune` here.")
    return True
