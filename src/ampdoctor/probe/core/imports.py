"""Calls back when the script has imported a module, without importing it first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[Any], None]


class _Watcher:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callback]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        for finder in sys.meta_path:
            spec = finder.find_spec(name, path, target) if finder is not self and hasattr(finder, "find_spec") else None
            if spec is not None:
                # Built-in modules share one loader, a class, which must stay as it is.
                if hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, type):
                    self._watch(spec.loader, name)
                return spec
        return None

    def _watch(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            loader.exec_module = execute
            execute(module)
            for callback in self.waiting.pop(name, []):
                callback(sys.modules.get(name, module))

        loader.exec_module = execute_and_tell


_watcher = _Watcher()


def when_imported(name: str, callback: Callback) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.waiting.setdefault(name, []).append(callback)


def remedy_module(name: str, part: str) -> Any:
    """By name, since the remedies build on the probe."""
    return import_module(f"{__name__.partition('.')[0]}.remedies.{name.replace('-', '_')}.{part}")
