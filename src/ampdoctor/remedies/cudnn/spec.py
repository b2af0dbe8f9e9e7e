from __future__ import annotations

from dataclasses import dataclass

from ..spec import BeforeLoop, Edit, Fidelity, Scope, Spec, Switches, Workload

# Autotuning costs a restart, and gains a few percent of the convolutions' time.
_SMALLEST_SHARE = 0.4


@dataclass(frozen=True)
class Options(Switches):
    enabled: bool | None = None
    benchmark: bool | None = None


def _suggest(workload: Workload) -> Options | None:
    # Where launches fill the step, other remedies will remove them.
    share = workload.image_share * (1.0 if workload.launch_share > 0.2 else workload.busy_share)
    may_gain = workload.cudnn_benchmark is False and workload.fixed_shapes and share > _SMALLEST_SHARE
    return Options(benchmark=True) if may_gain else None


def _edit(options: Options, _: Workload) -> list[Edit]:
    return [BeforeLoop(f"torch.backends.cudnn.{name} = {value}") for name, value in options.chosen().items()]


SPEC = Spec(
    title="cuDNN settings",
    does="Sets `torch.backends.cudnn.enabled` or `torch.backends.cudnn.benchmark`.",
    applies="cuDNN is off; or shapes are fixed and autotuning is off; or shapes keep changing and it is on.",
    numbers="Other algorithms round differently. With autotuning the choice can differ from run to run.",
    steps_aside="Where the script later sets these flags itself.",
    options=Options,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
    suggest=_suggest,
    edit=_edit,
    makes_own_plans=True,
    keeps_compiled_code=True,
    own_process=True,  # cuDNN keeps the plan of a shape for the life of the process
)
