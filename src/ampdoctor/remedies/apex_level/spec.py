from __future__ import annotations

from dataclasses import dataclass

from ..spec import Fidelity, Scope, Spec


@dataclass(frozen=True)
class Options:
    level: str = "O1"


SPEC = Spec(
    title="another level of apex amp",
    does="Passes another `opt_level` to `amp.initialize`, so that O1 and O2 can be compared.",
    applies="The script uses apex amp.",
    numbers="O2 keeps the model in fp16, beside fp32 master weights.",
    steps_aside="In a real job always, since its checkpoints would change their dtype.",
    options=Options,
    scope=Scope.SOURCE,
    fidelity=Fidelity.ROUNDS,
    label=lambda options: f"apex {options.level}",
    own_process=True,
)
