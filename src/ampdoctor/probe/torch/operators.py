"""Replaces torch's operators for the length of one model call, so that no other code ever finds a replacement."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..core.patching import Function
from . import compat
from .tensors import ORDINARY

_ABSENT = object()


class Replacement(NamedTuple):
    owner: Any
    name: str
    around: Function  # called as `around(original, *args, **kwargs)`
    compiles: bool = True  # it is a pure function of its arguments, which a compiler may trace


class Operators:
    """A context manager. Where several replace one operator, later ones go around earlier ones."""

    def __init__(self, replacements: Iterable[Replacement] = ()) -> None:
        self._replacements = [each for each in replacements if hasattr(each.owner, each.name)]
        self._wrappers: dict[tuple[Any, str], tuple[Function, Function]] = {}  # the original, and its stand-in
        for owner, name, around, _ in self._replacements:
            original, inner = self._wrappers.get((owner, name)) or (_original(owner, name),) * 2
            self._wrappers[owner, name] = original, partial(around, inner)
        opaque = {(each.owner, each.name) for each in self._replacements if not each.compiles}
        self._stand_ins = [
            (owner, name, _stand_in(owner, name, *functions, (owner, name) not in opaque))
            for (owner, name), functions in self._wrappers.items()
        ]
        self._saved: list[list[Any]] = []

    def __bool__(self) -> bool:
        return bool(self._stand_ins)

    def __enter__(self) -> None:
        self._saved.append([vars(owner).get(name, _ABSENT) for owner, name, _ in self._stand_ins])
        for owner, name, stand_in in self._stand_ins:
            setattr(owner, name, stand_in)

    def __exit__(self, *_: object) -> None:
        for (owner, name, _stand_in), before in zip(self._stand_ins, self._saved.pop()):
            delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

    def compilable(self) -> Operators:
        return Operators(each for each in self._replacements if each.compiles)

    def in_graph(self, traced: torch.fx.GraphModule) -> torch.fx.GraphModule:
        """A traced graph holds the original functions, whatever is patched later."""
        graph = copy.deepcopy(traced.graph)
        for (owner, name), (original, wrapper) in self._wrappers.items():
            replaced = _named(original, wrapper)
            for node in graph.nodes:
                is_method = node.op == "call_method" and owner is torch.Tensor and node.target == name
                if is_method or (node.op == "call_function" and node.target is original):
                    node.op, node.target = "call_function", replaced
        # Always a new module, since Dynamo refuses to compile code that was generated while it traced.
        return torch.fx.GraphModule(traced, graph)


def _has_own_class(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and type(value) not in ORDINARY for value in (*args, *kwargs.values()))


def _original(owner: Any, name: str) -> Any:
    """Another set of replacements may be in force just now."""
    current = getattr(owner, name)
    return getattr(current, "stands_in_for", current)


def _stand_in(owner: Any, name: str, original: Function, wrapper: Function, compiles: bool) -> Function:
    def replaced(*args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling():
            return (wrapper if compiles and not _has_own_class(args, kwargs) else original)(*args, **kwargs)
        if not _has_own_class(args, kwargs):
            return wrapper(*args, **kwargs)
        # Such a class may compare the function that it is given with the one that torch holds.
        current = getattr(owner, name)
        setattr(owner, name, original)
        try:
            return original(*args, **kwargs)
        finally:
            setattr(owner, name, current)

    vars(replaced)["stands_in_for"] = original
    return replaced


def _named(original: Function, wrapper: Function) -> Function:
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return (original if _has_own_class(args, kwargs) else wrapper)(*args, **kwargs)

    return replaced
