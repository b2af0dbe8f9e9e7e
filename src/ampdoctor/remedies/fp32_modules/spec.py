from __future__ import annotations

from dataclasses import dataclass, field

from ..spec import Fidelity, Scope, Spec


@dataclass(frozen=True)
class Options:
    modules: list[str] = field(default_factory=list)


SPEC = Spec(
    title="modules in fp32",
    does="Runs the named modules with autocast off and their inputs in fp32.",
    applies="They overflow, or fall back to a slow kernel, under autocast.",
    numbers="More exact.",
    steps_aside="For a module whose weights the script has cast to half precision.",
    options=Options,
    scope=Scope.MODEL,
    fidelity=Fidelity.ROUNDS,
    half_only=True,
)
