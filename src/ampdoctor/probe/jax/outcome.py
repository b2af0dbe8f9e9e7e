"""What a call has given, and which of it shows whether the job is still finite."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from .devices import is_alive
from .jitting import Call
from .program import Program


class Outcome(NamedTuple):
    """It holds only small arguments, so as to add nothing to the job's memory."""

    program: Program
    result: Any
    weights: list[Any]
    scalars: list[Any]

    @classmethod
    def of(cls, call: Call, program: Program, result: Any) -> Outcome:
        leaves = call.leaves if program.scalars else []
        return cls(program, result, among(leaves, program.small_weights), among(leaves, program.scalars))

    def telling(self) -> list[Any]:
        """Results shaped like weights may be gradients, which under a loss scale overflow in a sound step."""
        if (weights := list(filter(is_alive, self.weights))) and any(each > 1 for each in real_numbers(self.scalars)):
            return weights
        return list(filter(is_alive, among(jax.tree_util.tree_leaves(self.result), self.program.telling)))


def among(leaves: list[Any], indices: list[int]) -> list[Any]:
    return [leaves[index] for index in indices if index < len(leaves)]


def real_numbers(scalars: list[Any]) -> list[float]:
    return [float(each) for each in scalars if isinstance(each, float) or is_alive(each)]
