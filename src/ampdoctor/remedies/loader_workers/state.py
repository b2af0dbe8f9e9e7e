"""A fingerprint of everything that loading a batch can reach, which is equal across a fork while nothing changes."""

from __future__ import annotations

import dis
import enum
import functools
import random
import sys
import types
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import Subset

from ...probe.core.frames import is_users
from ...probe.torch import compat

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device, torch.Size}
# Their objects do not change, or change in ways that no sample depends on.
_TRUSTED_PACKAGES = {
    *("pathlib", "logging", "re", "regex", "datetime", "decimal", "fractions", "typing", "abc", "_abc", "_thread"),
    *("pyarrow", "datasets", "polars", "tokenizers", "transformers", "sentencepiece", "tiktoken"),
}
_TRUSTED_CLASSES = (
    "ImagingCore",
    "ufunc",
    "_ArrayFunctionDispatcher",
    "getset_descriptor",
    "member_descriptor",
    "slice",
)
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_MOST_OBJECTS = 50_000
# A longer container is hashed flat, and entered only at a sample of its items and at the batch's own.
_SHORT, _SAMPLED, _LONGEST_HASHED = 64, 16, 100_000
_LARGEST_HASHED, _SAMPLED_ELEMENTS = 1 << 18, 4096


class Unforkable(Exception):
    """The data set holds something that worker processes could not share, or whose state cannot be seen."""


class Fingerprint:
    def __init__(self, roots: Iterable[Any], rows: Sequence[Any]) -> None:
        self.holds_generator = False
        self._rows = [row for row in rows if isinstance(row, int)]
        self._seen: dict[int, Any] = {}
        self._facts: list[Any] = []
        pending = deque(roots)
        while pending:
            value = pending.popleft()
            if type(value) in _ATOMS:
                self._facts.append(repr(value) if type(value) is float else value)
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._parts(value)
            if len(self._seen) > _MOST_OBJECTS:
                raise Unforkable("the data set refers to too many objects to check")
        self.value = hash(tuple(self._facts))

    def _parts(self, value: Any) -> Iterable[Any]:
        kind: Any = type(value)
        self._facts.append(id(kind))
        numpy = sys.modules.get("numpy")
        if isinstance(value, torch.Tensor) or (numpy and isinstance(value, numpy.ndarray)):
            return self._array(value)
        if (state := _generator_state(value)) is not None:
            self.holds_generator = self.holds_generator or bool(state)
            return [state]
        if isinstance(value, (list, tuple, deque, dict, set, frozenset)):
            return [*self._items(value), getattr(value, "__dict__", None), kind]
        if isinstance(value, (enum.Enum, bytearray)) or (numpy and isinstance(value, (numpy.generic, numpy.dtype))):
            return [repr(value)]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, type):
            return _class_parts(value)
        package = str(kind.__module__).partition(".")[0]
        if package in _TRUSTED_PACKAGES or kind.__name__ in _TRUSTED_CLASSES or isinstance(value, types.ModuleType):
            return [id(value)]
        if package == "pandas":
            return [id(value), *(block.values for block in getattr(getattr(value, "_mgr", None), "blocks", ()))]
        if (parts := _callable_parts(value)) is not None:
            return parts
        if _has_native_state(kind):
            raise Unforkable(f"the data set holds a {kind.__name__}, whose state workers would share or repeat")
        if isinstance(value, Subset):
            self._rows += [int(value.indices[row]) for row in self._rows if 0 <= row < len(value.indices)]
        slots = [getattr(value, name, None) for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        return [getattr(value, "__dict__", None), *slots, kind]

    def _items(self, container: Any) -> list[Any]:
        is_mapping, count = isinstance(container, dict), len(container)
        values = container.values() if is_mapping else container
        if count <= _SHORT:
            return [count, *(container if is_mapping else ()), *values]
        if count <= _LONGEST_HASHED:
            try:
                self._facts.append(hash(tuple(values)))
            except TypeError:
                self._facts.append(hash(tuple(map(id, values))))
        if isinstance(container, (list, tuple)):
            return [count, *container[:: count // _SAMPLED], *(container[row] for row in self._within(count))]
        own = [dict.get(container, row) for row in self._rows] if is_mapping else []
        return [count, *islice(values, _SAMPLED), *own]

    def _array(self, array: Any) -> list[Any]:
        if isinstance(array, torch.Tensor):
            if not array.is_cpu or array.requires_grad:
                raise Unforkable("the data set holds a tensor that is on the GPU or needs a gradient")
            self._facts.append(compat.tensor_version(array))
            if array.layout != torch.strided or array.is_quantized:
                return []
        elif array.dtype.hasobject:
            return self._items(array.ravel()[:_LONGEST_HASHED].tolist())
        elif not array.flags.writeable:
            return [id(array)]
        count = array.numel() if isinstance(array, torch.Tensor) else array.size
        rows = [array[row] for row in self._within(len(array))] if count > _LARGEST_HASHED else []
        return [tuple(array.shape), _checksum(array, _LARGEST_HASHED), *(_checksum(row, 0) for row in rows)]

    def _within(self, count: int) -> list[int]:
        return [row for row in self._rows if 0 <= row < count]


def _checksum(array: Any, most_hashed_whole: int) -> int:
    if not isinstance(array, torch.Tensor):
        stride = 1 if array.size <= most_hashed_whole else array.size // _SAMPLED_ELEMENTS + 1
        return zlib.crc32(array.tobytes() if stride == 1 else array.flat[::stride].tobytes())
    count = array.numel()
    stride = 1 if count <= most_hashed_whole else count // _SAMPLED_ELEMENTS + 1
    chosen = (array.reshape(-1) if stride == 1 else array.take(torch.arange(0, count, stride))).clone()
    return zlib.crc32(compat.raw_bytes(chosen))


def _generator_state(value: Any) -> str | None:
    """Empty for a global generator, which is seeded anew for each batch."""
    numpy = sys.modules.get("numpy.random")
    shared = [random.random.__self__, torch.default_generator, numpy and numpy.rand.__self__]  # type: ignore[attr-defined]
    if any(value is generator for generator in shared) or isinstance(value, random.SystemRandom):
        return ""
    if isinstance(value, random.Random):
        return str(hash(value.getstate()[1]))
    if isinstance(value, torch.Generator):
        return str(_checksum(value.get_state(), _LARGEST_HASHED))
    if numpy and isinstance(value, (numpy.Generator, numpy.RandomState)):
        return repr(value.bit_generator.state if isinstance(value, numpy.Generator) else value.get_state())
    return None


def _class_parts(kind: type) -> list[Any]:
    """Only the user's own classes keep state in class attributes and globals."""
    own = [base for base in kind.__mro__ if _is_users_module(sys.modules.get(base.__module__))]
    skipped = ("__init__", "__annotations__", "__parameters__", "__orig_bases__", "__slotnames__", "_abc_impl")
    return [
        value for base in own for name, value in vars(base).items() if name not in skipped and "dataclass" not in name
    ]


def _is_users_module(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return is_users(file) if file else getattr(module, "__name__", None) == "__main__"


def _callable_parts(value: Any) -> list[Any] | None:
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (staticmethod, classmethod, property)):
        return [getattr(value, "__func__", None), getattr(value, "fget", None)]
    if hasattr(type(value), "cache_info"):
        return [value.cache_info().currsize, value.__wrapped__]
    is_compiled = isinstance(value, _NATIVE_METHODS) or type(value).__name__ == "cython_function_or_method"
    return [getattr(value, "__self__", None)] if is_compiled else None


def _function_parts(function: types.FunctionType) -> list[Any]:
    cells = [_contents(cell) for cell in function.__closure__ or ()]
    if not is_users(function.__code__.co_filename):
        return [id(function.__code__), *(cell for cell in cells if callable(cell))]
    used, attributes = _names(function.__code__)
    values = [function.__globals__.get(name) for name in used]
    modules = [value for value in values if isinstance(value, types.ModuleType) and _is_users_module(value)]
    values += [vars(module).get(name) for module in modules for name in attributes]
    return [id(function.__code__), *cells, *values, function.__defaults__, function.__kwdefaults__, vars(function)]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.cache
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code and its inner functions use, and all the names in them."""
    used = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    attributes = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            used, attributes = used + _names(inner)[0], attributes + _names(inner)[1]
    return used, attributes


@functools.cache
def _has_native_state(kind: type) -> bool:
    bases = [
        base for base in kind.__mro__ if base not in (object, types.SimpleNamespace) and base.__module__ != "typing"
    ]
    members = [(name, value) for base in bases for name, value in vars(base).items()]
    return any(
        isinstance(value, _NATIVE_METHODS) or (name == "__new__" and isinstance(value, types.BuiltinFunctionType))
        for name, value in members
    )
