from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="gradients exchanged in bf16",
    does="Gives DDP torch's `bf16_compress_hook`, which halves what the ranks send.",
    applies="Ranks wait for the exchange of gradients.",
    numbers="Each gradient is rounded to bf16 before the ranks' are added.",
    steps_aside="Where the script has a communication hook of its own, or weights that are not in fp32.",
    options=NoOptions,
    scope=Scope.STEP,
    fidelity=Fidelity.CHANGES,
    allowance="compression",
    suggest=lambda workload: NoOptions() if workload.waits_for_gradients else None,
    promise=lambda workload: 0.5 * workload.communication_share,
    own_process=True,  # a hook cannot be taken off
)
