from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="a wait in each step",
    does="Waits for MXNet's engine before each step, so that the loop cannot run ahead of it.",
    applies="Memory grows with the engine's queue.",
    numbers="The same.",
    steps_aside="In a real job always, since recipes do not cover MXNet.",
    options=NoOptions,
    scope=Scope.SOURCE,
    fidelity=Fidelity.EXACT,
    frameworks=("mxnet",),
)
