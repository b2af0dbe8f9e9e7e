from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

_SMALLEST_SHARE = 0.03

SPEC = Spec(
    title="batches prefetched to the GPU",
    does="Copies a batch's large tensors to the GPU on a second stream, while the step before is still running. Where "
    "the loader pins its batches, the copy begins a whole step ahead. The script still gets them on the CPU, and its "
    "own `.to()` or `.cuda()` finds the copy. The GPU holds up to three more batches.",
    applies="The GPU spends a part of each step copying batches that loader workers have prepared.",
    numbers="The same bytes.",
    steps_aside="For a tensor with which the script does anything else first, and for a loader without workers.",
    options=NoOptions,
    scope=Scope.STEP,
    fidelity=Fidelity.EXACT,
    suggest=lambda workload: NoOptions() if workload.upload_share > _SMALLEST_SHARE else None,
    promise=lambda workload: workload.upload_share * workload.busy_share,
    keeps_compiled_code=True,
)
