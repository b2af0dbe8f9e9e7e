"""Stands in for `jax.jit` and `jax.pmap`, so that calls of the script's compiled functions reach ampdoctor."""

from __future__ import annotations

import functools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from ..core.frames import user_site
from ..core.patching import ByIdentity, Function, Patches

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
        self._staged = jit(function, **options)
        self.as_written: Function = self._staged
        functools.update_wrapper(self, self._staged, updated=())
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

    @property
    def is_mapped(self) -> bool:
        """By `pmap`, whose function sees its arrays without their axis of devices."""
        return self.jit.__name__ == "pmap"

    def jaxpr(self, call: Call) -> Any:
        if self.is_mapped:
            return call.run(jax.make_jaxpr(self._staged, self.options.get("static_broadcasted_argnums", ())))
        return call.run(self._staged.trace).jaxpr

    def compiled_as(self, run: Function, compiler_options: dict[str, Any] | None) -> Jitted:
        """The same function, of which the script has a compiled form."""
        ahead = object.__new__(Jitted)
        vars(ahead).update(vars(self), as_written=run, kept={}, options=dict(self.options))
        if compiler_options:
            ahead.options["compiler_options"] = {**(self.options.get("compiler_options") or {}), **compiler_options}
        return ahead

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
        return _made_from(self, self._staged.lower(*args, **kwargs))

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return _made_from(self, self._staged.trace(*args, **kwargs))


# By what a script makes of a function ahead of time: its traced, lowered and compiled forms.
_sources: ByIdentity[Jitted] = ByIdentity()


def _made_from(function: Jitted | None, stage: Any) -> Any:
    """A compiled function is called without its static arguments, and so could not be traced again."""
    if function and not any(value not in (None, (), []) for key, value in function.options.items() if "static" in key):
        _sources[stage] = function
    return stage


def install(handle: Callable[[Call], Any]) -> None:
    def jit(original: Function, /, *args: Any, **options: Any) -> Any:
        if original.__name__ == "pmap" and len(args) == 2:
            options["axis_name"], args = args[1], args[:1]
        if (
            str(sys._getframe(2).f_globals.get("__name__")).startswith(_OWN_MODULES)
            or len(args) > 1
            or "fun" in options
        ):
            return original(*args, **options)
        if not args:
            return lambda function: Jitted(original, function, options, handle)
        return Jitted(original, args[0], options, handle)

    patches = Patches()
    patches.wrap(jax, "jit", jit)
    patches.wrap(jax, "pmap", jit)
    _follow_stages(patches)


def _follow_stages(patches: Patches) -> None:
    call_compiled = jax.stages.Compiled.__call__

    def lower(original: Function, traced: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _made_from(_sources.get(traced), original(traced, *args, **kwargs))

    def compile_(original: Function, lowered: Any, /, compiler_options: Any = None, **kwargs: Any) -> Any:
        compiled, function = original(lowered, compiler_options, **kwargs), _sources.get(lowered)
        if function is not None and not any(kwargs.values()):
            run = functools.partial(call_compiled, weakref.proxy(compiled))
            _sources[compiled] = function.compiled_as(run, compiler_options)
        return compiled

    def call(original: Function, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = _sources.get(compiled)
        return original(compiled, *args, **kwargs) if function is None else function(*args, **kwargs)

    patches.wrap(jax.stages.Traced, "lower", lower)
    patches.wrap(jax.stages.Lowered, "compile", compile_)
    patches.wrap(jax.stages.Compiled, "__call__", call)


def is_transformed() -> bool:
    """Whether the call is itself being differentiated, mapped or traced."""
    return not jax._src.core.trace_state_clean()


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
