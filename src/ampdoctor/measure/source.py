"""Looks things up in the user's source."""

import ast
import re

from ampdoctor.errors import BadInput
from ampdoctor.notebooks import source_of


def nodes_of(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source_of(file))))
    except (BadInput, OSError, SyntaxError, ValueError):
        return []


def line_that_grows(file: str, name: str) -> int | None:
    """Where the script appends to, or adds to, the variable or attribute `name`."""
    for node in nodes_of(file):
        changed = None
        if (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in ("append", "extend")
        ):
            changed = node.func.value
        elif isinstance(node, ast.AugAssign):
            changed = node.target
        elif isinstance(node, ast.Assign):
            target = node.targets[0]
            if isinstance(target, ast.Subscript):
                changed = target.value
            elif any(
                isinstance(part, ast.expr) and ast.unparse(part) == ast.unparse(target) for part in ast.walk(node.value)
            ):
                changed = target
        if changed is not None and re.findall(r"\w+", ast.unparse(changed))[-1:] == [name]:
            return changed.lineno
    return None
