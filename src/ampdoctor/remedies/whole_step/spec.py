from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec, Start, Workload

# These do nothing around a model's call, which it no longer sees.
_PARTNERS = (
    *("whole-step", "cuda-graphs", "compile", "fused-loss", "fused-optimizer", "channels-last", "pad-linear"),
    *("cudnn", "attention-backend", "debug-off", "loader-workers", "prefetch-batches"),
)


def _suggest(workload: Workload) -> NoOptions | None:
    """It needs a new process, and gains only where the host is still the limit under CUDA graphs."""
    may_gain = workload.optimizers and workload.fixed_shapes and workload.launch_share > 1
    return NoOptions() if may_gain and not workload.casts_weights else None  # no strict twin run could check that


def _mark_sources() -> None:
    from .marks import install

    install()


SPEC = Spec(
    title="the whole step as one graph",
    does="Traces the statements from the model's call to `backward()` as one graph, your own loss included, and "
    "replays it and its backward pass without autograd. The optimizer's fused update is replayed too. To reach those "
    "statements it marks them as their file is loaded; the file stays as it is. Their results have no `grad_fn`.",
    applies="The step still waits for the host under CUDA graphs. Only assignments, `with` blocks of them and a last "
    "`zero_grad()` lie between the model's call and `backward()`.",
    numbers="Those of `cuda-graphs` and `compile`.",
    steps_aside="As `cuda-graphs` does, and where Dynamo finds more than one graph, where a later backward pass could "
    "use one of the results, where the recipe sets fp16, and under `ampdoctor.apply()`. The model's own graphs are "
    "then replayed. Gradients go through autograd whenever a weight has a hook, or has a gradient already.",
    options=NoOptions,
    scope=Scope.STEP,
    fidelity=Fidelity.EXACT,
    suggest=_suggest,
    needs="cuda-graphs",
    goes_with=_PARTNERS.__contains__,
    at_start=_mark_sources,
    start=Start.TRACES,
    warm_up_steps=10,
    own_process=True,
    frees_the_host=True,
    keeps_compiled_code=True,
)
