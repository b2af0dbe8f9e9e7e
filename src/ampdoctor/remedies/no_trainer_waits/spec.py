from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, SetKeywords, Spec, Workload


def _suggest(workload: Workload) -> NoOptions | None:
    return NoOptions() if workload.on_gpu and workload.trains_in_transformers else None


SPEC = Spec(
    title="the Trainer without waits for the GPU",
    does="Lets the Hugging Face Trainer prepare the next step while the GPU works. Its check for a loss that is not "
    "finite is made on the GPU, and a small batch is uploaded from a pinned copy without blocking. The model's "
    "modules are listed more quickly, which the Trainer does several times a step. A patch only sets "
    "`logging_nan_inf_filter=False`, after which the logs show such a loss.",
    applies="The Trainer runs on a GPU.",
    numbers="The same weights and the same logs.",
    steps_aside="For a training loop whose check differs from the one that it knows. A batch is uploaded as written "
    "unless it is a mapping of tensors that together hold less than 1 MB.",
    options=NoOptions,
    scope=Scope.STEP,
    fidelity=Fidelity.EXACT,
    suggest=_suggest,
    promise=lambda workload: min(workload.busy_share, 1 - workload.busy_share),
    edit=lambda *_: [SetKeywords("TrainingArguments", {"logging_nan_inf_filter": "False"})],
    keeps_compiled_code=True,
)
