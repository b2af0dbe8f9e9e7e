"""Runs edited or rewritten copies of the user's files in their place, under the files' own names."""

from __future__ import annotations

import ast
import linecache
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any, Optional, Union

from .frames import is_users
from .patching import Function, Patches

# Is given a file's source and its path. None leaves the file alone.
Rewrite = Callable[[Union[str, bytes], str], Optional[ast.Module]]

_edited: dict[str, str] = {}  # by the real path
_rewrites: list[Rewrite] = []


def install(edited: dict[str, str]) -> None:
    _edited.update(edited)
    _hook_loading()


def rewrite(change: Rewrite) -> None:
    """For each of the user's files that is loaded from now on."""
    _rewrites[:] = [change]
    _hook_loading()


@cache
def _hook_loading() -> None:
    Patches().wrap(SourceFileLoader, "get_code", _get_code)
    # Python reads a script in C. It first asks these hooks whether the script is a package with a `__main__`.
    sys.path_hooks.insert(0, _Script)


def _compile(loader: SourceFileLoader) -> CodeType | None:
    """None for a file that runs as it is."""
    path, tree = loader.path, None
    text = _edited.get(os.path.realpath(path))
    if text is not None:
        linecache.cache[path] = (len(text), None, text.splitlines(True), path)
    if _rewrites and is_users(path):
        with suppress(OSError, SyntaxError, ValueError, RecursionError):  # Python reports these in its own words
            tree = _rewrites[0](loader.get_data(path) if text is None else text, path)
    source = tree or text
    return None if source is None else compile(source, path, "exec", dont_inherit=True)


def _get_code(get_code: Function, loader: SourceFileLoader, name: str) -> Any:
    return _compile(loader) or get_code(loader, name)


class _Script:
    """The finder and the loader of such a script."""

    def __init__(self, path: str) -> None:
        # Reading a pipe would empty it.
        code = _compile(SourceFileLoader("__main__", path)) if os.path.isfile(path) else None
        if code is None:
            raise ImportError
        self._path, self._code = path, code

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, origin=self._path) if name == "__main__" else None

    def exec_module(self, module: Any) -> None:
        """Only its presence matters: `runpy` asks for the code."""

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", __file__, "exec")

    def run(self, names: dict[str, Any]) -> None:
        """As Python runs a script, so that imports beside it and spawned workers find what they expect."""
        folder = os.path.dirname(os.path.realpath(self._path))
        sys.path[:] = [folder if entry == self._path else entry for entry in sys.path]
        names.update(__spec__=None, __package__=None, __file__=self._path)
        exec(self._code, names)
