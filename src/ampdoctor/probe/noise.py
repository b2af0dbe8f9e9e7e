"""Takes the randomness out of a model, since other dtypes and compiled kernels turn one seed into other numbers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .patching import Function, Patches

AS_IT_IS, NO_DROPOUT, FIXED_SAMPLES = range(3)
_PRIME, _STRIDE = 251, 157
_UNIFORM_DEVIATION = 12**-0.5


@contextmanager
def quieted(module: torch.nn.Module, level: int) -> Iterator[None]:
    """Dropout goes off through eval mode, except in layers that need training mode."""
    with Patches() as patches:
        for part in module.modules() if level >= NO_DROPOUT else ():
            if isinstance(part, torch.nn.RNNBase):
                patches.set(part, "dropout", 0.0)
            elif not hasattr(part, "running_mean"):
                patches.set(part, "training", False)
        for name, steady in _SAMPLERS.items() if level == FIXED_SAMPLES else ():
            patches.wrap(torch, name, steady)
        yield


def are_samples_fixed() -> bool:
    return hasattr(torch.rand, "__wrapped__")


def _pattern(drawn: torch.Tensor) -> torch.Tensor:
    """Integers from 1 to `_PRIME`, which every kernel computes alike."""
    return (torch.arange(drawn.numel(), device=drawn.device) * _STRIDE % _PRIME + 1).reshape(drawn.shape)


def _uniform(draw: Function, *args: Any, **kwargs: Any) -> Any:
    drawn = draw(*args, **kwargs)
    return (_pattern(drawn) / 256).type(drawn.dtype)


def _normal(draw: Function, *args: Any, **kwargs: Any) -> Any:
    return (_uniform(draw, *args, **kwargs) - 0.5) / _UNIFORM_DEVIATION


def _integers(draw: Function, *args: Any, **kwargs: Any) -> Any:
    drawn = draw(*args, **kwargs)
    bounds = [each for each in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(each, int)]
    if not bounds:
        return drawn
    low, high = [0, *bounds][-2:]
    return (low + (_pattern(drawn) - 1) * (high - low) // _PRIME).type(drawn.dtype)


_SAMPLERS = {"rand": _uniform, "rand_like": _uniform, "randn": _normal, "randn_like": _normal, "randint": _integers}
