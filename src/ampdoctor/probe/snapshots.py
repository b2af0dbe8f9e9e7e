"""Saves and restores what a forward pass changes."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_SCALARS = (int, float, bool)


def scalars(module: torch.nn.Module) -> list[tuple[int, str, Any]]:
    parts = enumerate(module.modules())
    return [(at, name, value) for at, part in parts for name, value in vars(part).items() if type(value) in _SCALARS]


def random_state(device: str) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]


@contextmanager
def restored(module: torch.nn.Module, device: str) -> Iterator[None]:
    """Undoes what a forward pass changes: buffers, counters and random state."""
    parts, values = list(module.modules()), scalars(module)
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    python_state, torch_state = random.getstate(), random_state(device)
    try:
        yield
    finally:
        for buffer, value in buffers:
            if buffer.shape == value.shape and 0 not in buffer.stride():
                buffer.data.copy_(value)
        for at, name, value in values:
            vars(parts[at])[name] = value
        random.setstate(python_state)
        torch.set_rng_state(torch_state[0])
        if device == "cuda":
            torch.cuda.set_rng_state(torch_state[1])
