import os
from dataclasses import dataclass, field

from ..spec import Fidelity, Scope, Spec


@dataclass(frozen=True)
class Options:
    lines: list[str] = field(default_factory=list)  # each as file:line
    modules: list[str] = field(default_factory=list)


def _label(options: Options) -> str:
    parts = [*map(os.path.basename, options.lines), *(f"module {path}" for path in options.modules)]
    return f"{', '.join(parts)} in fp32"


SPEC = Spec(
    title="lines in fp32",
    does="Runs every operator of the named source lines and layers with autocast off and its inputs in fp32.",
    applies="They need more digits, or more range, than the half dtype has.",
    numbers="More exact.",
    steps_aside="In a real job always, since it slows every operator and lines move.",
    options=Options,
    scope=Scope.SOURCE,
    fidelity=Fidelity.ROUNDS,
    label=_label,
    half_only=True,
    own_process=True,
    slows_the_step=True,
)
