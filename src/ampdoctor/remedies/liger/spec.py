from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec, Start, Workload


def _suggest(workload: Workload) -> NoOptions | None:
    may_gain = workload.trains and workload.on_gpu and {"liger_kernel", "transformers"} <= set(workload.packages)
    return NoOptions() if may_gain else None


SPEC = Spec(
    title="Liger Kernel",
    does="Runs the RMS norms and the gated activations of transformers' Llama, Mistral, Qwen2 and Qwen3 through Liger "
    "Kernel. The model object stays as it is, and still returns its logits.",
    applies="Liger Kernel is installed, and the model cannot be compiled, as with activation checkpointing. The "
    "compiler fuses the same operators and more.",
    numbers="Fused kernels keep intermediate values in fp32.",
    steps_aside="For a layer with hooks or with parts of an unknown class, and a norm whose weight and input differ in "
    "dtype. A backward pass that keeps its graph, or is itself differentiated, uses torch's operators.",
    options=NoOptions,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
    suggest=_suggest,
    idle_under="compile",
    start=Start.COMPILES,
)
