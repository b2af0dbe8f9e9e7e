"""Which of a module's variables the user's functions reach through the module itself, as in `__main__.gain = 2`.

A traced stretch has copies of its variables, so it would miss that.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from inspect import CO_OPTIMIZED
from itertools import chain
from types import CodeType

from .stretches import Stretch, clashes, names_in

_LOOK_UPS = ("import_module", "__import__", "sys.modules.get", "getmodule")
_ANY_MODULE = "*"  # one that is known only as the job runs
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass
class _Reach:
    used: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    is_handed_on: bool = False  # and so any of its variables may be reached


# By the file that reaches, and then by the last part of the module's name. A file knows its own module by its path.
_reaches: dict[str, dict[str, _Reach]] = {}


def note(tree: ast.Module, file: str) -> None:
    _reaches[file] = _Reader(tree, file).found
    obstacle.cache_clear()


@cache
def obstacle(stretch: Stretch, code: CodeType, module: str) -> str | None:
    """For a stretch of this code and this module."""
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} if code.co_flags & CO_OPTIMIZED else set()
    names = set(chain(*names_in([*stretch.forward, stretch.loss])))
    for file, found in list(_reaches.items()):  # another thread may be importing
        for reach in filter(None, map(found.get, (code.co_filename, module.rpartition(".")[2], _ANY_MODULE))):
            assigned = names if reach.is_handed_on else reach.assigned
            if clashes(stretch.forward, stretch.loss, reach.used - own, assigned - own):
                return f"code in {file} can reach the statements' variables through their module"
    return None


class _Reader:
    def __init__(self, tree: ast.Module, file: str) -> None:
        self._file = file
        self._imported = {
            alias.asname or alias.name.rpartition(".")[2]: alias.name.rpartition(".")[2]
            for node in ast.walk(tree)
            if isinstance(node, (ast.Import, ast.ImportFrom))
            for alias in node.names
        }
        self.found: dict[str, _Reach] = defaultdict(_Reach)
        waiting: list[tuple[ast.AST, bool]] = [(tree, False)]
        for parent, is_in_function in waiting:
            for node in ast.iter_child_nodes(parent):
                self._read(node, parent, is_in_function)
                waiting.append((node, is_in_function or isinstance(node, _FUNCTIONS)))

    def _read(self, node: ast.AST, parent: ast.AST, is_in_function: bool) -> None:
        if isinstance(node, ast.ImportFrom) and node.module and is_in_function:
            self.found[node.module.rpartition(".")[2]].used.update(alias.name for alias in node.names)
        module = self._module_in(node, is_in_function)
        if module is None or (isinstance(parent, ast.Call) and parent.func is node):
            return
        reach, name = self.found[module], parent.attr if isinstance(parent, ast.Attribute) else "__dict__"
        if name == "__dict__":
            # A file's own top level cannot run in the middle of a stretch, but it can give its scope away.
            reach.is_handed_on |= is_in_function or not isinstance(parent, (ast.Subscript, ast.Compare, ast.Expr))
        elif is_in_function:
            reach.used.add(name)
            reach.assigned.update([] if isinstance(getattr(parent, "ctx", None), ast.Load) else [name])

    def _module_in(self, node: ast.AST, is_in_function: bool) -> str | None:
        """The module that this expression may give, or whose variables it gives."""
        if isinstance(node, ast.Name):
            return self._imported.get(node.id)
        if isinstance(node, ast.Attribute):
            return _ANY_MODULE if node.attr in ("f_globals", "__globals__") else self._imported.get(node.attr)
        if isinstance(node, ast.Subscript) and _dotted(node.value) == "sys.modules":
            return self._named_by(node.slice)
        if isinstance(node, ast.Call) and node.args:
            return self._named_by(node.args[0]) if _dotted(node.func).endswith(_LOOK_UPS) else None
        own_scope = ("globals",) if is_in_function else ("globals", "locals", "vars")
        return self._file if isinstance(node, ast.Call) and _dotted(node.func) in own_scope else None

    def _named_by(self, name: ast.expr) -> str:
        if isinstance(name, ast.Constant):
            return str(name.value).rpartition(".")[2]
        return self._file if _dotted(name) == "__name__" else _ANY_MODULE


def _dotted(node: ast.expr) -> str:
    return f"{_dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")
