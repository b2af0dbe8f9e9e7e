"""Describes the script: its models, optimizers, trainer and precision."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .. import wire
from ..core.frames import all_frames, locals_of, user_frames
from . import compat
from .call_sites import name_of
from .job import Job
from .origins import Origins
from .ranks import rank_count
from .tensors import DTYPE_NAMES

# Outermost first: the Hugging Face Trainer runs on Accelerate.
_TRAINERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}
_MODELS_NAMED = 5


def describe(job: Job, loader: wire.Loader | None, origins: Origins, is_in_step: Callable[[int], bool]) -> wire.Script:
    called = job.registry.models()
    models = sorted([model for model in called if is_in_step(model.number)] or called, key=lambda model: -model.size)
    kinds = {type(part) for module in job.registry.modules() for part in module.modules()}
    parts = {kind.__name__ for kind in kinds}
    return wire.Script(
        models=[model.name for model in models[:_MODELS_NAMED]],
        variable=_variable_of(models[0].reference()) if models else None,
        parameters=sum(model.size for model in models),
        trains=job.trains or job.trains_in_call,
        optimizers=[_optimizer(each, origins) for each in job.registry.optimizers()],
        scaler=job.precision.scaling.script_scales,
        scaler_remade_at=job.precision.scaling.remade_at,
        autocast=[
            (device, DTYPE_NAMES[dtype], site) for (device, dtype), site in job.precision.autocasting.asked.items()
        ],
        turns_autocast_off=job.precision.turned_off,
        loader=loader,
        framework="fabric" if "_FabricModule" in parts else _trainer(),
        compiled=job.script_compiles or compat.has_compiled(),
        parallel=sorted(part for part in parts if "DataParallel" in part or part.startswith("FSDP")),
        ranks=rank_count(),
        casts_at=list(origins.casts_at),
        mask_makers=_mask_makers({kind.__module__ for kind in kinds}),
    )


def trainers_steps() -> int | None:
    """The updates that Lightning or the Hugging Face Trainer plans to make."""
    for frame in all_frames():
        name = _TRAINERS.get(str(frame.f_globals.get("__name__")))
        trainer = locals_of(frame).get("self") if name else None
        if name == "transformers":
            return getattr(getattr(trainer, "state", None), "max_steps", None) or None
        if name == "lightning" and getattr(trainer, "training", False):
            steps = getattr(trainer, "estimated_stepping_batches", None)
            return steps if isinstance(steps, int) and steps > 0 else None
    return None


def _optimizer(optimizer: Any, origins: Origins) -> wire.Optimizer:
    groups = optimizer.param_groups
    settings = {repr([item for item in group.items() if item[0] not in ("params", "param_names")]) for group in groups}
    fused = all(group.get("fused") for group in groups)
    return wire.Optimizer(type(optimizer).__name__, fused, len(groups), len(settings), origins.sites.get(optimizer))


def _mask_makers(modules: set[str]) -> list[str]:
    return sorted(
        f"{module}.{name}"
        for module in modules
        if module.startswith("transformers.models.")
        for name in ("create_causal_mask", "create_bidirectional_mask")
        if hasattr(sys.modules.get(module), name)
    )


def _variable_of(module: object) -> str | None:
    frame = next(user_frames(), None)
    name = frame and name_of(module, frame)
    return name if name and name.isidentifier() else None


def _trainer() -> str | None:
    running = {frame.f_globals.get("__name__") for frame in all_frames()}
    found = next((name for module, name in _TRAINERS.items() if module in running), None)
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return found or ("accelerate" if getattr(state, "_shared_state", None) else None)
