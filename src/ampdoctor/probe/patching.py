"""Replaces attributes, and puts them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

Function = Callable[..., Any]


class Patches(ExitStack):
    """`close` undoes everything, last first."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, type) and name not in vars(owner):
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Function) -> None:
        """Route calls through `around(original, *args, **kwargs)`. An attribute that is absent is left alone."""
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, wrapper)


class Builtin:
    """Stands in for a built-in function. Unlike a Python function, it does not bind when kept on a class."""

    def __init__(self, module: Any, name: str, around: Function) -> None:
        self.__wrapped__ = getattr(module, name)
        self.__name__ = self.__qualname__ = name
        self.__module__, self.__doc__ = module.__name__, self.__wrapped__.__doc__
        self._around = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
