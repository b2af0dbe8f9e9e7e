from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec, Start, Workload

_SMALLEST_LAUNCH_SHARE = 0.2


def _suggest(workload: Workload) -> NoOptions | None:
    may_gain = workload.on_gpu and workload.fixed_shapes and workload.launch_share > _SMALLEST_LAUNCH_SHARE
    return NoOptions() if may_gain and not workload.generates else None


SPEC = Spec(
    title="CUDA graphs",
    does="Records the forward and backward kernels of each graph that Dynamo finds in the model, and replays each with "
    "one launch. Dynamo's guards decide on every call whether a recording still holds. Outputs and gradients are "
    "copied out of the recording's memory.",
    applies="The step is launch-bound, and its shapes repeat.",
    numbers="The same kernels, and so the same numbers. A gradient of a gradient, as in a gradient penalty, is added "
    "to the other gradients in another order, which changes the rounding in half precision.",
    steps_aside="As `compile` does, and in distributed jobs. A graph that synchronises, draws random numbers on the "
    "host or writes into its arguments runs as usual, and so does a call whose last backward pass is still to come.",
    options=NoOptions,
    scope=Scope.MODEL,
    fidelity=Fidelity.EXACT,
    suggest=_suggest,
    promise=lambda workload: 1 - workload.busy_share,
    start=Start.TRACES,
    warm_up_steps=8,
    keeps_compiled_code=True,
)
