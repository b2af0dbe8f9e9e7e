from __future__ import annotations

from dataclasses import dataclass, field

from ..spec import Fidelity, Scope, Spec


@dataclass(frozen=True)
class Options:
    operators: list[str] = field(default_factory=list)


SPEC = Spec(
    title="operators in fp32",
    does="Runs the named operators, and so their backward passes, in fp32, and casts the result back. A recipe "
    "reaches those that a model calls.",
    applies="Their atomic additions are slow in half precision.",
    numbers="More exact: sums are accumulated in fp32.",
    steps_aside="For an operator that returns a view.",
    options=Options,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
    half_only=True,
    differs_in_recipe=True,
)
