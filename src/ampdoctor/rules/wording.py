"""Phrases that several rules share."""

import math
import os
from collections.abc import Iterable

from ampdoctor.record.profile import Operator
from ampdoctor.record.script import Script
from ampdoctor.remedies.fused_optimizer.spec import FUSABLE
from ampdoctor.traces.kernels import short_name

_TORCH_DTYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}


def ms(value: float, digits: int = 3) -> str:
    if value >= 10_000:
        return f"{number(value / 1000, digits)} s"
    return f"{number(value, digits)} ms"


def number(value: float, digits: int = 3) -> str:
    """With this many significant digits, never in exponent form."""
    if value <= 0 or not math.isfinite(value):
        return "0" if value == 0 else f"{value:.{digits}g}"
    return f"{value:.{min(4, max(0, digits - 1 - math.floor(math.log10(value))))}f}"


def times(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.1f}x" if ratio >= 1.15 else f"{ratio:.2f}x"


def unset(variable: str, script: Script | None) -> str:
    site = script.sets_variables.get(variable) if script else None
    return f"stop setting {variable} at {os.path.basename(site[0])}:{site[1]}" if site else f"unset {variable}"


def torch_dtype(dtype: str) -> str:
    return _TORCH_DTYPES.get(dtype, "torch.bfloat16")


def main_kernels(operators: Iterable[Operator], count: int = 2) -> str:
    totals: dict[str, float] = {}
    for operator in operators:
        for kernel, kernel_ms in operator.kernels.items():
            totals[short_name(kernel)] = totals.get(short_name(kernel), 0.0) + kernel_ms
    return ", ".join(sorted(totals, key=lambda name: -totals[name])[:count])


def switch_to(precision: str, script: Script | None) -> str:
    """How to choose a precision, in the terms of the script's own framework."""
    framework = script.framework if script else None
    if framework in ("lightning", "fabric"):
        value = {"fp16": "16-mixed", "bf16": "bf16-mixed"}.get(precision, "32-true")
        return f'{"Trainer" if framework == "lightning" else "Fabric"}(precision="{value}")'
    if framework == "transformers":
        return (
            f"TrainingArguments({precision}=True)"
            if precision in _TORCH_DTYPES
            else "TrainingArguments(bf16=False, fp16=False)"
        )
    if framework == "accelerate":
        return f'Accelerator(mixed_precision="{precision if precision in _TORCH_DTYPES else "no"}")'
    if script and script.casts_weights:
        return f"weights and inputs in {_TORCH_DTYPES.get(precision, 'torch.float32')}"
    if precision not in _TORCH_DTYPES:
        return "autocast(..., enabled=False)"
    scaler = " with a GradScaler" if precision == "fp16" and (script is None or script.trains) else ""
    return f"autocast(..., dtype={_TORCH_DTYPES[precision]}){scaler}"


def fused_optimizer(script: Script | None) -> str:
    if script and "fused-optimizer" in script.edit_obstacles:
        return "the fused update that `ampdoctor tune` offers"
    if script and script.framework == "transformers":
        return 'TrainingArguments(optim="adamw_torch_fused")'
    names = [optimizer.name for optimizer in script.optimizers if optimizer.name in FUSABLE] if script else []
    return f"{names[0] if names else 'AdamW'}(..., fused=True)"


def compiled(script: Script | None, mode: str | None = None) -> str:
    if script and script.framework == "transformers":
        return f'TrainingArguments(torch_compile_mode="{mode}")' if mode else "TrainingArguments(torch_compile=True)"
    return f'torch.compile(model, mode="{mode}")' if mode else "torch.compile(model)"


def can_fuse(script: Script | None) -> bool:
    if script is None or "fused-optimizer" in script.obstacles:
        return False
    return any(optimizer.name in FUSABLE and not optimizer.fused for optimizer in script.optimizers)
