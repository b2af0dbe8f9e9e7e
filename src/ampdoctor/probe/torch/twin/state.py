"""Finds the tensors that a job keeps from step to step, under names that are the same in every run."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ...core.frames import all_frames, is_users, locals_of, variables_of
from ..models import Registry, unwrapped
from ..tensors import weights_of

_DEEPEST, _MOST_OBJECTS, _LONGEST_CONTAINER = 4, 20_000, 2048
_LARGEST_LOOSE_TENSOR = 1 << 26
_NOT_STATE = (type, types.ModuleType, types.FunctionType, Dataset, DataLoader, torch.optim.Optimizer)
_TRAINERS = ("lightning", "pytorch_lightning", "transformers")


def lasting_tensors(registry: Registry) -> dict[str, torch.Tensor]:
    """Weights, buffers, and whatever else the script's variables hold, such as a moving average."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in _named(registry):
        found.setdefault(id(tensor), (name, tensor))
    return dict(reversed(found.values()))


def _named(registry: Registry) -> Iterator[tuple[str, torch.Tensor]]:
    held = _held_by([*_variables(), *((f"model {at}", module) for at, module in enumerate(registry.modules(), 1))])
    for name, module in ((name, unwrapped(value)) for name, value in held if issubclass(type(value), torch.nn.Module)):
        yield from module.named_parameters(name)
        yield from module.named_buffers(name)
    for name, tensor in ((name, value) for name, value in held if issubclass(type(value), torch.Tensor)):
        if tensor.is_floating_point() and tensor.is_leaf and tensor.numel() <= _LARGEST_LOOSE_TENSOR:
            yield name, tensor
    for number, weight in enumerate(weights_of(*registry.optimizers())):
        yield f"optimized weight {number}", weight


def _variables() -> list[tuple[str, Any]]:
    """The outermost come first."""
    scopes = [
        variables_of(frame) if is_users(frame.f_code.co_filename) else {"trainer": locals_of(frame).get("self")}
        for frame in all_frames()
        if is_users(frame.f_code.co_filename) or str(frame.f_globals.get("__name__")).startswith(_TRAINERS)
    ]
    return [(name, value) for scope in reversed(scopes) for name, value in scope.items() if name[:2] != "__"]


def _held_by(variables: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Each value is named after the first variable that reaches it, so that one which a patch adds renames nothing."""
    pending = deque((rank, name, value, 0) for rank, (name, value) in enumerate(variables))
    found: dict[int, tuple[int, str, Any]] = {}
    while pending and len(found) < _MOST_OBJECTS:
        rank, name, value, depth = pending.popleft()
        if issubclass(type(value), _NOT_STATE) or (id(value) in found and found[id(value)][0] <= rank):
            continue
        found[id(value)] = rank, name, value
        if depth < _DEEPEST and not issubclass(type(value), (torch.nn.Module, torch.Tensor)):
            pending += [(rank, f"{name}.{key}", member, depth + 1) for key, member in _members(value)]
    return [(name, value) for _, name, value in sorted(found.values(), key=itemgetter(0))]


def _members(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, (list, tuple)):
        members: Any = enumerate(value)
    elif kind.__module__.startswith(("_ampdoctor", "ampdoctor")):
        return []
    else:
        members = (value if issubclass(kind, dict) else _attributes(value)).items()
    plain = (type(None), bool, int, float, str)
    chosen = islice(members, _LONGEST_CONTAINER)
    return [(key, member) for key, member in chosen if type(member) not in plain and type(key) in (int, str)]


def _attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
