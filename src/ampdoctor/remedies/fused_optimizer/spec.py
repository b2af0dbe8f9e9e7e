from __future__ import annotations

from ..spec import Edit, Fidelity, NoOptions, Scope, SetKeywords, Spec, Workload

FUSABLE = ("Adam", "AdamW", "SGD")


def _fusable(workload: Workload) -> list[str]:
    return [name for name in workload.unfused_optimizers if name in FUSABLE]


def _edit(_: NoOptions, workload: Workload) -> list[Edit]:
    return [SetKeywords(name, {"fused": "True"}) for name in dict.fromkeys(_fusable(workload))]


SPEC = Spec(
    title="fused optimizer",
    does="Makes each update of an Adam, AdamW or SGD with torch's fused kernel, which also saves GradScaler's "
    "synchronisation for the first two. The optimizer's settings, and so its checkpoints, stay as they are.",
    applies="The optimizer is one of those and is not fused yet.",
    numbers="The same update, rounded differently.",
    steps_aside="For any update in which a weight, its gradient and its state differ in layout, dtype or device, or in "
    "which only some weights have a momentum buffer. On the CPU, for weights in half precision.",
    options=NoOptions,
    scope=Scope.STEP,
    fidelity=Fidelity.ROUNDS,
    suggest=lambda workload: NoOptions() if _fusable(workload) else None,
    promise=lambda workload: 0.6 * workload.optimizer_share,
    edit=_edit,
    keeps_compiled_code=True,
)
