"""How far the script is through the loops around its step, where each is a plain `for` of known length."""

from __future__ import annotations

import ast
import linecache
import operator
from collections.abc import Callable
from types import FrameType
from typing import Any

from .frames import user_frames, variables_of

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_SAME_ITEMS = ("tqdm", "track")
# The passes of a loader so far and its length, or None for anything else.
LoaderPosition = Callable[[Any], "tuple[int, int] | None"]


class _Unknown(Exception):
    pass


def position(of_loader: LoaderPosition) -> tuple[int, int] | None:
    """The passes through the innermost loop so far, and in all."""
    done, total = 0, 1
    try:
        for frame in reversed(list(user_frames())):
            for loop in _loops_around(frame):
                index, count = _place_in(loop, frame, of_loader)
                done, total = done * count + index, total * count
    except Exception:  # the script's own objects may raise anything
        return None
    return (done, total) if total > 1 else None


def _loops_around(frame: FrameType) -> list[ast.For]:
    """Outermost first."""
    found: list[ast.For] = []
    node: ast.AST | None = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    while node is not None:
        if isinstance(node, (ast.While, ast.comprehension, ast.ListComp, ast.GeneratorExp)):
            raise _Unknown
        if isinstance(node, ast.For):
            if any(isinstance(part, (ast.Break, ast.Return)) for part in ast.walk(node)):
                raise _Unknown
            found.append(node)
        spans = (each for each in ast.iter_child_nodes(node) if isinstance(each, (ast.stmt, ast.expr)))
        node = next((each for each in spans if each.lineno <= frame.f_lineno <= (each.end_lineno or 0)), None)
    return found


def _place_in(loop: ast.For, frame: FrameType, of_loader: LoaderPosition) -> tuple[int, int]:
    names, items, target = variables_of(frame), loop.iter, loop.target
    while isinstance(items, ast.Call) and (callee := ast.unparse(items.func).rpartition(".")[2]) != "range":
        if callee == "enumerate" and isinstance(target, ast.Tuple):
            target = target.elts[1]
        elif callee not in _SAME_ITEMS:
            raise _Unknown
        items = items.args[0]
    if isinstance(items, ast.Call):
        numbers = range(*(_value(argument, names) for argument in items.args))
        return numbers.index(_value(target, names)), len(numbers)
    if place := of_loader(_value(items, names)):
        return place
    raise _Unknown


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    """It calls nothing."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.Attribute):
        return getattr(_value(node.value, names), node.attr)
    if isinstance(node, ast.BinOp):
        return _ARITHMETIC[type(node.op)](_value(node.left, names), _value(node.right, names))
    raise _Unknown
