"""Replaces attributes, and puts them back."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

Function = Callable[..., Any]
_Value = TypeVar("_Value")


class Patches(ExitStack):
    """`close` undoes everything, last first."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, type) and name not in vars(owner):
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def set_own(self, owner: Any, name: str, value: Any) -> None:
        """For an attribute that the object itself may lack, and then lacks again afterwards."""
        own = vars(owner)
        self.callback(own.__setitem__, name, own[name]) if name in own else self.callback(own.pop, name, None)
        own[name] = value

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


class ByIdentity(Generic[_Value]):
    """A weak table for modules and tensors, whose `==` is no identity. A new object at an old address is unknown."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], _Value]] = {}

    def __contains__(self, owner: object) -> bool:
        return id(owner) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __setitem__(self, owner: object, value: _Value) -> None:
        key, entries = id(owner), self._entries
        entries[key] = (weakref.ref(owner, lambda _: entries.pop(key, None)), value)

    def get(self, owner: object) -> _Value | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def discard(self, owner: object) -> None:
        self._entries.pop(id(owner), None)

    def items(self) -> list[tuple[Any, _Value]]:
        alive = [(reference(), value) for reference, value in list(self._entries.values())]
        return [(owner, value) for owner, value in alive if owner is not None]

    def clear(self) -> None:
        self._entries.clear()
