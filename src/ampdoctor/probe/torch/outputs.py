"""Casts a model's outputs back to the dtype that the script expects.

A model may return its logits and the loss made from them. The cast logits are then no part of the loss's graph, so
a script that asks for their gradient is given that of the tensor before the cast.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

import torch

from ..core.patching import Function, Patches
from .tensors import map_tensors

_MARK = "ampdoctor cast"


def cast_outputs(output: Any, sources: Collection[torch.dtype], target: torch.dtype) -> Any:
    casts: dict[int, torch.Tensor] = {}

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in sources:
            return tensor
        if id(tensor) not in casts:
            casts[id(tensor)] = result = tensor.type(target)
            if tensor is not output and tensor.grad_fn is not None and result.grad_fn is not None:
                result.grad_fn.metadata[_MARK] = True  # type: ignore[index]
        return casts[id(tensor)]

    return map_tensors(cast, output)


def origin_of(tensor: Any) -> tuple[Any, int] | None:
    """The node that made a cast output's original, and which of its results that was."""
    node = getattr(tensor, "grad_fn", None)
    return node.next_functions[0] if node is not None and _MARK in node.metadata else None


def forward_hooks(patches: Patches) -> None:
    patches.wrap(torch.Tensor, "register_hook", _register_hook)
    patches.wrap(torch.Tensor, "retain_grad", _retain_grad)


def _register_hook(register: Function, tensor: torch.Tensor, hook: Function) -> Any:
    origin = origin_of(tensor)
    if origin is None:
        return register(tensor, hook)
    (node, at), dtype = origin, tensor.dtype

    def before_node(gradients: tuple[Any, ...]) -> Any:
        changed = None if gradients[at] is None else hook(gradients[at].type(dtype))
        return None if changed is None else (*gradients[:at], changed.type(gradients[at].dtype), *gradients[at + 1 :])

    return node.register_prehook(before_node)


def _retain_grad(retain: Function, tensor: torch.Tensor) -> None:
    if origin_of(tensor) is None:
        retain(tensor)
        return
    reference = weakref.ref(tensor)
    totals: list[torch.Tensor] = []

    def keep(gradient: torch.Tensor) -> None:
        totals[:] = [sum(totals, gradient.clone())]
        if (alive := reference()) is not None:
            alive.grad = totals[0]

    _register_hook(retain, tensor, keep)


def grad_by_origins(grad: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `torch.autograd.grad`."""
    listed = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
    origins = list(map(origin_of, listed))
    edge = getattr(torch.autograd.graph, "GradientEdge", None)
    if edge is None or not any(origins):
        return grad(outputs, inputs, *args, **kwargs)
    found = grad(outputs, [edge(*origin) if origin else each for each, origin in zip(listed, origins)], *args, **kwargs)
    return tuple(
        g.type(each.dtype) if origin and g is not None else g for g, each, origin in zip(found, listed, origins)
    )
