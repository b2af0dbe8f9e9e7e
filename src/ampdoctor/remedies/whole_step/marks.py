"""Gives each stretch a second way to run, as its file is loaded. The file itself, and its line numbers, stay.

Which statement first calls a model is not known yet, so each of them gets a mark:

    if STEPS and STEPS.forward("train.py:12:4", model, x, criterion, y):
        output, loss = STEPS.assigned()
        optimizer.zero_grad()
        STEPS.backward()
    else:
        output = model(x)
        ...  # the next mark
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...probe.core import sources
from ...probe.core.patching import Function
from . import reach
from .stretches import Stretch, names_in, stretches_in

_STEPS = "__ampdoctor_steps__"


@dataclass(eq=False)
class Mark:
    file: str
    stretch: Stretch
    statements: list[ast.stmt]  # from this mark on

    def function(self, values: Sequence[Any], around: Callable[[Any], Function | None]) -> Function:
        """It takes the mark's names, and gives the loss and what is assigned.

        `around` may give a function for a callee. That is called in its place, with the callee as its first argument.
        """
        taken, assigned = names_in([*self.statements, self.stretch.loss])
        template = f"def forward({', '.join(taken)}): return None, {_tuple_of(assigned)}"
        definition = _parsed(template, (self.statements or [self.stretch.backward])[0])
        statements, definition.body[0].value.elts[0] = copy.deepcopy((self.statements, self.stretch.loss))
        definition.body[:0] = statements
        names: dict[str, Any] = {"__name__": __name__}
        for call in [node for node in ast.walk(definition) if isinstance(node, ast.Call)]:
            if instead := around(_value_of(call.func, dict(zip(taken, values)))):
                name = f"__ampdoctor_{len(names)}__"
                names[name] = instead
                call.func, call.args = _parsed(name, call).value, [call.func, *call.args]
        exec(compile(ast.Module([definition], []), self.file, "exec", dont_inherit=True), names)
        made: Function = names["forward"]
        return made


class Steps:
    """What marked code calls. It is false until the remedy has given it its methods."""

    forward: Function | None = None
    assigned: Function | None = None
    backward: Function | None = None

    def __bool__(self) -> bool:
        return self.forward is not None

    def __reduce__(self) -> Any:
        return bool, ()  # a marked function may be sent to a process without ampdoctor


STEPS = Steps()
MARKS: dict[str, Mark] = {}


def install() -> None:
    sources.rewrite(marked)


def marked(source: str | bytes, file: str) -> ast.Module | None:
    reach.note(ast.parse(source, file), file)
    if b"backward" not in (source.encode() if isinstance(source, str) else source):
        return None
    tree, stretches = stretches_in(source, file)
    for stretch in stretches:
        stretch.body[stretch.at : stretch.at + len(stretch.statements)] = [_both_ways(file, stretch, stretch.forward)]
    if not stretches:
        return None
    head = [each for each in tree.body if getattr(each, "module", None) == "__future__"]
    at = tree.body.index(head[-1]) + 1 if head else int(ast.get_docstring(tree) is not None)
    tree.body.insert(at, _parsed(f"from {__name__} import STEPS as {_STEPS}", tree.body[at]))
    return tree


def _both_ways(file: str, stretch: Stretch, statements: list[ast.stmt]) -> ast.stmt:
    first = (statements or [stretch.backward])[0]
    key = f"{file}:{first.lineno}:{first.col_offset}"
    MARKS[key] = Mark(file, stretch, statements)
    taken, assigned = names_in([*statements, stretch.loss])
    test = f"{_STEPS} and {_STEPS}.forward({', '.join([repr(key), *taken])})"
    choice: ast.If = _parsed(f"if {test}: {_tuple_of(assigned)} = {_STEPS}.assigned()", first)
    choice.body += [*stretch.clearing, _parsed(f"{_STEPS}.backward()", stretch.backward)]
    if statements:
        choice.orelse = [first, _both_ways(file, stretch, statements[1:])]
    else:
        choice.orelse = [*stretch.clearing, stretch.backward]
    return choice


def _value_of(dotted: ast.expr, values: dict[str, Any]) -> Any:
    if isinstance(dotted, ast.Attribute):
        return getattr(_value_of(dotted.value, values), dotted.attr, None)
    return values.get(dotted.id) if isinstance(dotted, ast.Name) else None


def _tuple_of(names: list[str]) -> str:
    return f"({''.join(name + ', ' for name in names)})"


def _parsed(statement: str, place: ast.AST) -> Any:
    parsed = ast.parse(statement).body[0]
    for node in ast.walk(parsed):
        ast.copy_location(node, place)
    return parsed
