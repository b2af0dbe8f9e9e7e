from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="frozen weights stored in half",
    does="Keeps a half-precision copy of each weight of a matmul or convolution that does not change, so that autocast "
    "has nothing to cast. The weights themselves stay in fp32, so the copies add half their size to memory.",
    applies="Inference, or a frozen part of a model in training.",
    numbers="The same products as under autocast.",
    steps_aside="For a weight as soon as anything writes to it or it needs a gradient, and when memory is short.",
    options=NoOptions,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.EXACT,
    suggest=lambda workload: None if workload.trains or workload.casts_weights else NoOptions(),
    half_only=True,
    differs_in_recipe=True,
)
