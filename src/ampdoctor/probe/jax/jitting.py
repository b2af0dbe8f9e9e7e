"""Stands in for `jax.jit`, so that the script's calls of its jitted functions pass through ampdoctor."""

from __future__ import annotations

import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from ..core.frames import user_site
from ..core.patching import Function, Patches

# Wrapped functions that JAX's own modules make are its operators.
_OWN_MODULES = ("jax.", __name__.partition(".")[0])


class Call(NamedTuple):
    function: Jitted
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def leaves(self) -> list[Any]:
        return list(jax.tree_util.tree_leaves((self.args, self.kwargs)))

    def with_leaves(self, leaves: list[Any]) -> Call:
        structure = jax.tree_util.tree_structure((self.args, self.kwargs))
        return Call(self.function, *jax.tree_util.tree_unflatten(structure, leaves))

    def run(self, jitted: Function | None = None) -> Any:
        return (jitted or self.function.as_written)(*self.args, **self.kwargs)


class _Nesting(threading.local):
    is_inside = False


_nesting = _Nesting()


class Jitted:
    """Only an outermost call in the main thread is handed on. Any other is traced into that one, or loads data."""

    def __init__(
        self, jit: Function, function: Function, options: dict[str, Any], handle: Callable[[Call], Any]
    ) -> None:
        self.as_written = jit(function, **options)
        functools.update_wrapper(self, self.as_written, updated=())
        self.__wrapped__ = self.function = function
        self.jit, self.options, self._handle = jit, options, handle
        self.name = str(getattr(self.as_written, "__name__", "function"))
        # The same for a function that a loop makes and jits anew in every step.
        self.origin: Hashable = (self.name, user_site())
        self.kept: dict[Hashable, Any] = {}  # what ampdoctor has made of it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _nesting.is_inside or threading.current_thread() is not threading.main_thread():
            return self.as_written(*args, **kwargs)
        _nesting.is_inside = True
        try:
            return self._handle(Call(self, args, kwargs))
        finally:
            _nesting.is_inside = False

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.as_written, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.as_written], 0)  # so that a checkpoint holds nothing of ampdoctor's

    def __repr__(self) -> str:
        return repr(self.as_written)

    # `jax.stages.Wrapped` looks these two up without `__getattr__`.
    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.as_written.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.as_written.trace(*args, **kwargs)


def install(handle: Callable[[Call], Any]) -> None:
    def jit(original: Function, /, *args: Any, **options: Any) -> Any:
        if (
            str(sys._getframe(2).f_globals.get("__name__")).startswith(_OWN_MODULES)
            or len(args) > 1
            or "fun" in options
        ):
            return original(*args, **options)
        if not args:
            return lambda function: Jitted(original, function, options, handle)
        return Jitted(original, args[0], options, handle)

    Patches().wrap(jax, "jit", jit)


def is_transformed() -> bool:
    """Whether the call is itself being differentiated, mapped or traced."""
    return not jax._src.core.trace_state_clean()


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
