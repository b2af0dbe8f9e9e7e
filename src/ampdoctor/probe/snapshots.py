"""Saves and restores what a forward pass changes."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .channel import is_distributed
from .tensors import map_tensors, tensors_in

_SCALARS = (int, float, bool)


def scalars(module: torch.nn.Module) -> list[tuple[int, str, Any]]:
    parts = enumerate(module.modules())
    return [(at, name, value) for at, part in parts for name, value in vars(part).items() if type(value) in _SCALARS]


def random_state(device: str) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]


def _stored_tensors(parts: list[torch.nn.Module]) -> list[tuple[torch.nn.Module, str, Any]]:
    """Buffers, and attributes such as a recurrent state."""
    return [
        (part, name, value)
        for part in parts
        for name, value in (*part.named_buffers(recurse=False), *vars(part).items())
        if isinstance(value, (torch.Tensor, tuple)) and tensors_in(value)
    ]


@contextmanager
def restored(module: torch.nn.Module, device: str) -> Iterator[None]:
    """Undoes what a forward pass changes: buffers, stored tensors, counters and random state."""
    parts, values = list(module.modules()), scalars(module)
    # DDP and FSDP bind tensors of their own as they run, and must find them as they left them.
    bindings = [] if is_distributed() else _stored_tensors(parts)
    for part, name, value in bindings:
        # The autograd graph behind a carried state may be gone.
        if any(tensor.grad_fn for tensor in tensors_in(value)):
            setattr(part, name, map_tensors(torch.Tensor.detach, value))
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    python_state, torch_state = random.getstate(), random_state(device)
    try:
        yield
    finally:
        for buffer, value in buffers:
            if buffer.shape == value.shape and 0 not in buffer.stride():
                buffer.data.copy_(value)
        for part, name, value in bindings:
            if getattr(part, name, None) is not value:
                setattr(part, name, value)
        for at, name, value in values:
            vars(parts[at])[name] = value
        random.setstate(python_state)
        torch.set_rng_state(torch_state[0])
        if device == "cuda":
            torch.cuda.set_rng_state(torch_state[1])
