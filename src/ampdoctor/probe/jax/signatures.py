"""How the calls of each jitted function differ from one another. Each difference makes JAX compile it again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax

from .jitting import Call, Jitted
from .program import Program

Shapes = tuple[tuple[int, ...], ...]


@dataclass
class History:
    first: Call  # with its static arguments alone
    shapes: Shapes
    varying: set[tuple[int, int]] = field(default_factory=set)  # an array of the batch, and one of its axes
    change: str | None = None  # "function" or "static argument", where the latest call differed in that


class Signatures:
    def __init__(self) -> None:
        self._histories: dict[int, History] = {}

    def note(self, number: int, call: Call, program: Program) -> History:
        shapes, static = self.shapes(call, program), _only_static(call)
        history = self._histories.setdefault(number, History(static, shapes))
        if call.function is not history.first.function:
            history.change = "function"
        else:
            history.change = "static argument" if static != history.first else None
        for index, (first, shape) in enumerate(zip(history.shapes, shapes) if shapes != history.shapes else ()):
            history.varying |= {(index, axis) for axis, sizes in enumerate(zip(first, shape)) if sizes[0] != sizes[1]}
        return history

    def shapes(self, call: Call, program: Program) -> Shapes:
        """Of the batch. Only the arguments that hold it are flattened, since a model's may be slow to."""
        arguments, kept = [*call.args, *(call.kwargs[name] for name in sorted(call.kwargs))], call.function.kept
        if ("batch", id(program)) not in kept:
            places = [(number, index) for number, each in enumerate(arguments) for index in range(len(_leaves(each)))]
            wanted = [places[index] for index in program.batch if index < len(places)]
            kept["batch", id(program)] = {
                number: [index for at, index in wanted if at == number] for number, _ in wanted
            }
        found: list[tuple[int, ...]] = []
        for number, indices in kept["batch", id(program)].items():
            leaves = _leaves(arguments[number : number + 1])
            found += [getattr(leaves[index], "shape", ()) for index in indices if index < len(leaves)]
        return tuple(found)


def _leaves(value: Any) -> list[Any]:
    return list(jax.tree_util.tree_leaves(value))


def _only_static(call: Call) -> Call:
    """Plain numbers alone: the script may well build an equal object for each call."""
    positions, names = static_arguments(call.function)
    args = tuple(each if at in positions and type(each) in (int, float) else None for at, each in enumerate(call.args))
    return Call(
        call.function,
        args,
        {name: each for name, each in call.kwargs.items() if name in names and type(each) in (int, float)},
    )


def static_arguments(function: Jitted) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """JAX has matched positions with names."""
    info = getattr(function.as_written, "_jit_info", None)
    return getattr(info, "static_argnums", ()), getattr(info, "static_argnames", ())
