"""Finds the script's variables that keep a little more alive after every step."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from .. import wire
from ..core.frames import site_of, user_frames, variables_of
from .tensors import tensors_in

_DEEPEST_GRAPH = 100_000


def find(order: wire.FindHolders) -> wire.Steps[wire.Holders]:
    sizes = [_sizes()]
    for _ in range(order.length):
        yield
        sizes.append(_sizes())
    growing = [
        wire.Holder(name, file, keeps_graph)
        for (file, name), (size, keeps_graph) in sizes[2].items()
        if size > sizes[1].get((file, name), (size, False))[0] > sizes[0].get((file, name), (size, False))[0]
    ]
    return wire.Holders(growing)


def _sizes() -> dict[tuple[str, str], tuple[int, bool]]:
    """For each variable that holds tensors: its length, or the size of its autograd graph."""
    found = {}
    for frame in user_frames():
        for name, value in _variables(variables_of(frame)):
            key = (site_of(frame)[0], name)
            if isinstance(value, torch.Tensor):
                found[key] = (_graph_size(value), True) if value.grad_fn else (value.numel(), False)
            elif isinstance(value, (list, deque, dict)) and value:
                last = tensors_in(next(reversed(value.values() if isinstance(value, dict) else value)))
                if last:
                    found[key] = (len(value), any(tensor.grad_fn for tensor in last))
    return found


def _variables(scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in scope.items():
        if name.startswith("__") or isinstance(value, (type, type(torch))):
            continue
        yield name, value
        members = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if isinstance(members, dict) and len(members) < 200:
            yield from ((key, member) for key, member in list(members.items()) if isinstance(key, str))


def _graph_size(tensor: torch.Tensor) -> int:
    seen, pending = set[Any](), [tensor.grad_fn]
    while pending and len(seen) < _DEEPEST_GRAPH:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return len(seen)
