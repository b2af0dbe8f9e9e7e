from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec, Start, Workload

_SMALLEST_SHARE = 0.5


def _suggest(workload: Workload) -> NoOptions | None:
    is_wide = workload.wide_matmul_share * workload.busy_share > _SMALLEST_SHARE
    return NoOptions() if is_wide and "torchao" in workload.packages else None


SPEC = Spec(
    title="FP8 linear layers",
    does="Runs large linear layers through torchao's FP8 matmul with dynamic scaling. Weights stay as they are.",
    applies="torchao is installed, the GPU has compute capability 8.9 or more, and the model is compiled.",
    numbers="Inputs, weights and gradients are rounded to 2 or 3 mantissa bits inside those layers.",
    steps_aside="For narrow layers, and where autocast is off.",
    options=NoOptions,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.CHANGES,
    allowance="fp8",
    suggest=_suggest,
    start=Start.COMPILES,
    half_only=True,
)
