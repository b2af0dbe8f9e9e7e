"""Finds the stretches of a file in which nothing but assignments lead up to a backward pass.

No code can look at their results before that pass, so autograd need not follow them.
"""

from __future__ import annotations

import ast
import symtable
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, takewhile

_LONGEST = 16
# With these a name may go unread, or be read in another scope.
_UNSAFE = (
    *(ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension, ast.NamedExpr),
    *(ast.Yield, ast.YieldFrom, ast.Await),
)


@dataclass(eq=False)
class Stretch:
    body: list[ast.stmt]  # the block that holds it
    at: int
    forward: list[ast.stmt]
    clearing: list[ast.stmt]  # a `zero_grad()` just before the backward pass
    backward: ast.stmt
    loss: ast.expr

    @property
    def statements(self) -> list[ast.stmt]:
        return [*self.forward, *self.clearing, self.backward]

    def holds(self, line: int) -> bool:
        return self.statements[0].lineno <= line <= (self.backward.end_lineno or 0)


def stretches_in(source: str | bytes, file: str) -> tuple[ast.Module, list[Stretch]]:
    """The file's tree, and its stretches. The later ones of a block come first."""
    tree, shared = ast.parse(source, file), _SharedNames(symtable.symtable(source, file, "exec"))  # type: ignore[arg-type]
    blocks = (getattr(node, field, None) for node in ast.walk(tree) for field in ("body", "orelse"))
    return tree, [stretch for block in blocks if isinstance(block, list) for stretch in _stretches_of(block, shared)]


class _SharedNames:
    """A traced stretch has copies of its variables, which the functions that it calls can neither read nor set."""

    def __init__(self, table: symtable.SymbolTable) -> None:
        scopes = list(table.get_children())
        for scope in scopes:
            scopes += scope.get_children()
        outer = [each for scope in scopes for each in scope.get_symbols() if each.is_free() or not each.is_local()]
        self._used = {each.get_name() for each in outer}
        self._set = {each.get_name() for each in outer if each.is_assigned()}

    def matter_to(self, forward: list[ast.stmt], loss: ast.expr) -> bool:
        return "exec" in self._used or clashes(forward, loss, self._used, self._set)


def clashes(forward: list[ast.stmt], loss: ast.expr, used: set[str], set_elsewhere: set[str]) -> bool:
    """Whether it matters that a called function may use these variables, or set those."""
    parts = list(_in_order([*forward]))
    # No function runs after the loss's own assignment.
    assigned = names_in(parts[:-1] if isinstance(loss, ast.Name) else parts)[1]
    return bool(used.intersection(assigned) or set_elsewhere.intersection(chain(*names_in([*parts, loss]))))


def _stretches_of(body: list[ast.stmt], shared: _SharedNames) -> Iterator[Stretch]:
    for at, statement in reversed(list(enumerate(body))):
        call, loss = _method_call(statement, "backward")
        if call and loss and not (call.args or call.keywords) and _is_safe(loss) and not shared.matter_to([], loss):
            clearing = [each for each in body[max(0, at - 1) : at] if _clears(each)]
            end = at - len(clearing)
            forward = list(takewhile(_only_assigns, reversed(body[max(0, end - _LONGEST) : end])))[::-1]
            while shared.matter_to(forward, loss):
                del forward[0]
            yield Stretch(body, end - len(forward), forward, clearing, statement, loss)


def _method_call(statement: ast.stmt, name: str) -> tuple[ast.Call | None, ast.expr | None]:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == name:
        return call, call.func.value
    return None, None


def _clears(statement: ast.stmt) -> bool:
    call, _ = _method_call(statement, "zero_grad")
    return call is not None and sum(isinstance(node, ast.Call) for node in ast.walk(call)) == 1


def _only_assigns(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        is_plain = all(item.optional_vars is None and _is_safe(item) for item in statement.items)
        return is_plain and all(map(_only_assigns, statement.body))
    return isinstance(statement, (ast.Assign, ast.AugAssign)) and _is_safe(statement)


def _is_safe(tree: ast.AST) -> bool:
    return not any(isinstance(node, _UNSAFE) or len(getattr(node, "ops", ())) > 1 for node in ast.walk(tree))


def names_in(parts: list[ast.AST]) -> tuple[list[str], list[str]]:
    """Those that these statements take from before, and those that they assign."""
    taken: dict[str, None] = {}
    assigned: dict[str, None] = {}
    for part in _in_order(parts):
        names = [node for node in ast.walk(part) if isinstance(node, ast.Name)]
        reads = [node.id for node in names if isinstance(node.ctx, ast.Load) or isinstance(part, ast.AugAssign)]
        taken.update((name, None) for name in reads if name not in assigned)
        assigned.update((node.id, None) for node in names if isinstance(node.ctx, ast.Store))
    return list(taken), list(assigned)


def _in_order(parts: list[ast.AST]) -> Iterator[ast.AST]:
    for part in parts:
        yield from _in_order([*part.items, *part.body]) if isinstance(part, ast.With) else [part]
