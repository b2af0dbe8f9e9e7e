from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="one batch replayed",
    does="Feeds one batch again and again, which shows what the step would take with a perfect loader.",
    applies="The step waits for a DataLoader.",
    numbers="The model sees the wrong data.",
    steps_aside="In a real job always, since it would learn from one batch.",
    options=NoOptions,
    scope=Scope.SOURCE,
    fidelity=Fidelity.CHANGES,
    frameworks=("torch", "keras", "mxnet"),
    bypasses_loader=True,
)
