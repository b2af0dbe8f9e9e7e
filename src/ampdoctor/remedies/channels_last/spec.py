from __future__ import annotations

from ..spec import BeforeLoop, Edit, Fidelity, NoOptions, Scope, Spec, Workload

_FORMATS = {4: "channels_last", 5: "channels_last_3d"}
_SMALLEST_SHARE = 0.05


def _edit(_: NoOptions, workload: Workload) -> list[Edit]:
    """One format cannot serve both kinds of convolution."""
    if len(workload.image_ranks) != 1:
        return []
    return [
        BeforeLoop(f"{model}.to(memory_format=torch.{_FORMATS[workload.image_ranks[0]]})") for model in workload.models
    ]


SPEC = Spec(
    title="channels_last",
    does="Hands every 2-D and 3-D convolution its input and weight in channels-last layout, which the norms, "
    "activations and pooling after it keep. Parameters and checkpoints keep their own layout.",
    applies="Convolutions spend time transposing, or 2-D norm and depthwise kernels are slow.",
    numbers="Other kernels round differently.",
    steps_aside="Before any other operator, such as a view, the tensor goes back to its usual layout.",
    options=NoOptions,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
    suggest=lambda workload: NoOptions() if workload.image_share > _SMALLEST_SHARE else None,
    promise=lambda workload: 0.3 * workload.image_share * workload.busy_share,
    edit=_edit,
)
