from __future__ import annotations

from ..spec import AroundLoop, Fidelity, NoOptions, Scope, Spec, Workload


def _suggest(workload: Workload) -> NoOptions | None:
    return None if workload.trains or workload.optimizers or workload.gradients_off else NoOptions()


SPEC = Spec(
    title="gradients off",
    does="Calls the model under `torch.no_grad()`. In a recipe each output keeps the model's inputs, so that the "
    "call can be repeated if the script asks for a gradient after all.",
    applies="The script never takes a gradient.",
    numbers="The same outputs and gradients.",
    steps_aside="Once the script has an optimizer or takes a gradient, and for a model whose call changes its state.",
    options=NoOptions,
    scope=Scope.MODEL,
    fidelity=Fidelity.EXACT,
    suggest=_suggest,
    edit=lambda _, __: [AroundLoop("torch.no_grad()")],
    warm_up_steps=4,
    differs_in_recipe=True,
)
