from __future__ import annotations

from ..spec import BeforeLoop, Fidelity, NoOptions, Scope, Spec

_STATEMENTS = (
    "torch.autograd.set_detect_anomaly(False)",
    "torch.use_deterministic_algorithms(False)",
    "torch.backends.cudnn.deterministic = False",
)

SPEC = Spec(
    title="debugging switches off",
    does="Turns off deterministic algorithms, `cudnn.deterministic` and anomaly detection.",
    applies="One of them is on.",
    numbers="Runs are no longer repeatable bit for bit, and a NaN in the backward pass no longer raises.",
    steps_aside="Never.",
    options=NoOptions,
    scope=Scope.STEP,
    fidelity=Fidelity.ROUNDS,
    edit=lambda _, __: [BeforeLoop(statement) for statement in _STATEMENTS],
)
