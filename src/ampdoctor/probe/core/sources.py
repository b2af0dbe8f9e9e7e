"""Runs edited copies of the user's files in their place, under the files' own names."""

from __future__ import annotations

import linecache
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from .patching import Function, Patches

_edited: dict[str, str] = {}  # by the real path


def install(edited: dict[str, str]) -> None:
    _edited.update(edited)
    Patches().wrap(SourceFileLoader, "get_code", _get_code)
    # Python reads a script in C. It first asks these hooks whether the script is a package with a `__main__`.
    sys.path_hooks.insert(0, _Script)


def _compile(path: str) -> CodeType:
    text = _edited[os.path.realpath(path)]
    linecache.cache[path] = (len(text), None, text.splitlines(True), path)
    return compile(text, path, "exec", dont_inherit=True)


def _get_code(get_code: Function, loader: SourceFileLoader, name: str) -> Any:
    return _compile(loader.path) if os.path.realpath(loader.path) in _edited else get_code(loader, name)


class _Script:
    """The finder and the loader of an edited script."""

    def __init__(self, path: str) -> None:
        if os.path.realpath(path) not in _edited:
            raise ImportError
        self._path = path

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
        exec(_compile(self._path), names)
