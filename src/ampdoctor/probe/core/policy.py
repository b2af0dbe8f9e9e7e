"""What the name of a precision means in practice. It needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["fp32", "fp16", "bf16"]


@dataclass(frozen=True)
class Policy:
    """None leaves that choice to the script."""

    compute: Dtype | None = None  # of matmuls and convolutions
    parameters: Dtype | None = None  # in which a model sees weights that the script has cast
    masters: bool = True  # those weights stay as the script made them, and the model gets copies
    loss_scale: Literal["as-written", "off", "on"] = "as-written"  # on: one is added if the script has none
    tf32: bool | None = None
    keeps_autocast_off: bool = True  # even where the script never turns it on, as with `enabled=args.amp`


_COMPUTE: dict[str, Dtype] = {"fp32": "fp32", "ieee": "fp32", "tf32": "fp32", "fp16": "fp16", "bf16": "bf16"}


def policy_for(precision: str, in_recipe: bool) -> Policy:
    """A variant shows the script as it would be if rewritten for the precision. A recipe must leave its state alone.

    So a recipe keeps the script's weights and its GradScaler, which also skips the update after a bad batch.
    """
    compute = _COMPUTE.get(precision)
    if compute is None:
        return Policy()
    return Policy(
        compute,
        parameters=compute,
        masters=in_recipe,
        loss_scale="on" if compute == "fp16" else "as-written" if in_recipe else "off",
        tf32={"ieee": False, "tf32": True}.get(precision),
        keeps_autocast_off=in_recipe,
    )
