"""Notices changes to the Python state that a model's forward pass may read, which a replay would have frozen."""

from __future__ import annotations

import contextlib
import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .. import private
from ..frames import is_users
from ..tensors import is_plain

_SCALARS = (type(None), bool, int, float)
_VALUES = (*_SCALARS, str, tuple, list, dict, torch.Tensor)
_DEEPEST_ATTRIBUTE = 3
_LARGEST_CONTAINER = 1000

Reader = Callable[[], Any]


class Watch:
    """Covers every module's numbers, tensors, parts and hooks, and whatever else the user's own code names."""

    def __init__(self, model: torch.nn.Module) -> None:
        parts = list(model.modules())
        self._named: set[str] = set()
        self._readers: list[Reader] = []
        self._containers: list[Any] = [table.values() for part in parts for table in private.member_tables(part)]
        self._hooks = [table for part in parts for table in private.hook_tables(part)]
        variables = list(self._variables_of({type(part) for part in parts}))
        # Most of what is watched is read on every step, so it is kept in a form that needs no Python loop.
        places = [(vars(part), name) for part in parts for name, value in vars(part).items() if _is_state(value)]
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        for part in parts:
            self._follow_attributes(part, _DEEPEST_ATTRIBUTE)
        for read in variables:
            self._follow(read, _DEEPEST_ATTRIBUTE)
        self._tensors = [value for value in self._read() if isinstance(value, torch.Tensor) and is_plain(value)]
        if any(tensor.is_cuda for tensor in self._tensors):
            # A kernel gets a number on the host by value.
            self._readers += [partial(private.tensor_version, tensor) for tensor in self._tensors if not tensor.is_cuda]
        self._values, self._addresses = self._read(), list(map(torch.Tensor.data_ptr, self._tensors))

    def has_changed(self) -> bool:
        try:
            values = self._read()
        except (AttributeError, KeyError, ValueError):  # a variable was deleted
            return True
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if len(values) != len(self._values) or addresses != self._addresses or any(self._hooks):
            return True
        return not (all(map(operator.is_, values, self._values)) or all(map(_is_same, values, self._values)))

    def _read(self) -> list[Any]:
        return [
            *map(dict.get, self._owners, self._names),
            *chain.from_iterable(self._containers),
            *[read() for read in self._readers],
        ]

    def _variables_of(self, classes: set[type]) -> Iterator[Reader]:
        """The globals and closure cells of the user's `forward` methods, and of their own code that those call."""
        members = [vars(base) for base in {base for each in classes for base in each.__mro__}]
        queue, seen = [table.get("forward") for table in members], set()
        while queue:
            function = _users_function(queue.pop())
            if function is None or function in seen:
                continue
            seen.add(function)
            instructions = [each for code in _with_nested(function.__code__) for each in dis.get_instructions(code)]
            # A string may be a name for `getattr`.
            names = {each.argval for each in instructions if isinstance(each.argval, str)}
            self._named |= names
            used = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"} & set(function.__globals__)
            queue += [table.get(name) for table in members for name in names]
            queue += [function.__globals__[name] for name in used]
            yield from (partial(operator.getitem, function.__globals__, name) for name in used)
            yield from (partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ())

    def _follow(self, read: Reader, depth: int) -> None:
        try:
            value = read()
            is_steady = _is_same(value, read())
        except Exception:  # a property may raise anything
            return
        if is_steady and isinstance(value, _VALUES):
            self._readers.append(read)
            if isinstance(value, (list, dict)) and len(value) <= _LARGEST_CONTAINER:
                self._containers.append(value.values() if isinstance(value, dict) else value)
        elif depth and not callable(value) and not _is_library(value):
            self._follow_attributes(value, depth - 1)

    def _follow_attributes(self, owner: Any, depth: int) -> None:
        for name in self._named.intersection(dir(owner)) if self._named else ():
            member = inspect.getattr_static(owner, name, None)
            # Such a property may compute something. A trainer's, such as `global_step`, only looks it up.
            computes = isinstance(member, property) and (
                _users_function(member) or getattr(member.fget, "__module__", "").startswith("torch.")
            )
            is_registered = isinstance(owner, torch.nn.Module) and member is None and name not in vars(owner)
            if not (computes or is_registered):
                self._follow(partial(getattr, owner, name), depth)


def _is_state(value: Any) -> bool:
    return type(value) in _SCALARS or isinstance(value, torch.Tensor)


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return isinstance(first, (int, float, str)) and bool(first == second)


def _is_library(value: Any) -> bool:
    return isinstance(value, ModuleType) and not is_users(vars(value).get("__file__") or "<built-in>")


def _users_function(member: Any) -> FunctionType | None:
    if isinstance(member, (property, staticmethod, classmethod)):
        member = member.fget if isinstance(member, property) else member.__func__
    if isinstance(member, FunctionType):
        with contextlib.suppress(ValueError):
            member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) and is_users(member.__code__.co_filename) else None


def _with_nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _with_nested(each))]
