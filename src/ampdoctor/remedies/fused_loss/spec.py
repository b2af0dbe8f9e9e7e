from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec, Start

_SMALLEST_SHARE = 0.03

SPEC = Spec(
    title="the loss compiled with the model",
    does="Keeps the logits and the loss that a model makes from them in one traced graph. The compiler then fuses the "
    "two, and the logits' gradient is never copied out. Without it the graph is cut at the logits. Where the script "
    "itself calls `cross_entropy` on 16 million logits or more, that call is compiled too.",
    applies="The model is compiled, and its vocabulary is large.",
    numbers="Fused kernels keep intermediate values in fp32.",
    steps_aside="Once the script hooks the logits, differentiates by them or makes another loss from them. That "
    "backward pass computes the model again, and is right too. The script's own loss stays as it is with class "
    "weights or soft targets, and under activation checkpointing.",
    options=NoOptions,
    scope=Scope.MODEL,
    fidelity=Fidelity.ROUNDS,
    suggest=lambda workload: NoOptions() if workload.trains and workload.loss_share > _SMALLEST_SHARE else None,
    promise=lambda workload: workload.loss_share / 2,
    needs="compile",
    in_others_edit=True,
    start=Start.COMPILES,
    warm_up_steps=6,
)
