from __future__ import annotations

from ..compile.spec import in_the_trainer, untraced_masks
from ..spec import CallInstead, Edit, Fidelity, NoOptions, Scope, Spec, Start, Workload

_SMALLEST_LAUNCH_SHARE = 0.2
_DEFINITION = '''\
compiled_{0} = torch.compile({0}, mode="reduce-overhead")
def graphed_{0}(*args, **kwargs):
    """Copies the outputs, since the next replay of a CUDA graph overwrites them."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, compiled_{0}(*args, **kwargs))
'''


def _suggest(workload: Workload) -> NoOptions | None:
    may_gain = workload.on_gpu and workload.fixed_shapes and workload.launch_share > _SMALLEST_LAUNCH_SHARE
    return NoOptions() if may_gain and not workload.generates else None


def _edit(_: NoOptions, workload: Workload) -> list[Edit]:
    if workload.trains_in_transformers and workload.fixed_shapes:
        return in_the_trainer("reduce-overhead", workload)
    if not (workload.models and workload.fixed_shapes):
        return []
    calls = [
        CallInstead(each, [f"compiled_{each}", f"graphed_{each}"], _DEFINITION.format(each)) for each in workload.models
    ]
    return [*calls, *untraced_masks(workload)]


SPEC = Spec(
    title="CUDA graphs",
    does="Records the forward and backward kernels of each graph that Dynamo finds in the model, and replays each with "
    "one launch. Dynamo's guards decide on every call whether a recording still holds. Outputs are copied out of the "
    "recording's memory. So are the weights' gradients, once the script keeps one until the next backward pass. A "
    "patch has the step call the model through `torch.compile`'s graphs.",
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
    edit=_edit,
    covers_edit_of="compile",
    edit_may_fail=True,  # torch's own CUDA graphs refuse some scripts that ours accept
    start=Start.TRACES,
    warm_up_steps=8,
    frees_the_host=True,
    keeps_compiled_code=True,
)
