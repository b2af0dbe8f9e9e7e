"""The Trainer goes through all of a model's modules five times a step, which with LoRA takes longer than launching it.

These do the same without torch's nested generators and dotted names. A model with its own way of listing is left to it.
"""

from __future__ import annotations

import inspect
import sys
from itertools import repeat
from operator import attrgetter, contains
from typing import Any

import torch
from torch.nn import Module

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch import compat


def shorten_walks(undo: Patches) -> None:
    # Not `Module.parameters` itself, which compiled models call and guard.
    undo.wrap(Module, "train", _train)
    undo.wrap(Module, "zero_grad", _zero_grad)
    undo.wrap(getattr(sys.modules.get("accelerate"), "Accelerator", None), "clip_grad_norm_", _clip)
    undo.wrap(
        getattr(sys.modules.get("transformers.modeling_utils"), "ModuleUtilsMixin", None), "num_parameters", _Counts()
    )


def _overrides(parts: list[Module], *names: str) -> bool:
    kinds, own = set(map(type, parts)), list(map(vars, parts))
    by_class = any(getattr(kind, name) is not getattr(Module, name) for kind in kinds for name in names)
    return by_class or any(any(map(contains, own, repeat(name))) for name in names)


def _weights(model: Module) -> list[torch.nn.Parameter] | None:
    parts = compat.all_parts(model)
    if _overrides(parts, "named_modules") or _overrides([model], "parameters", "named_parameters"):
        return None
    return compat.parameters_of(parts)


def _train(train: Function, model: Module, mode: bool = True) -> Any:
    """Nothing is to be done where every module is in that mode and has torch's own `train`."""
    # A class with its own `train` is most often near the top, and calls this one again.
    if mode is not model.training or _overrides(list(model.children()), "train"):
        return train(model, mode)
    parts = compat.all_parts(model)
    is_usual = not (_overrides(parts[1:], "train") or _overrides(parts, "children", "named_children"))
    return model if is_usual and set(map(attrgetter("training"), parts)) == {mode} else train(model, mode)


def _zero_grad(zero_grad: Function, model: Module, *args: Any, **kwargs: Any) -> None:
    is_trainers = sys._getframe(2).f_globals.get("__name__") == "transformers.trainer"
    if args or kwargs or not is_trainers or (weights := _weights(model)) is None:
        zero_grad(model, *args, **kwargs)
        return
    for weight in weights:
        if weight.grad is not None:
            weight.grad = None


def _clip(clip: Function, accelerator: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        inspect.isgenerator(parameters)
        and parameters.gi_code is getattr(Module.parameters, "__code__", None)
        and inspect.getgeneratorstate(parameters) == inspect.GEN_CREATED
        and (given := inspect.getgeneratorlocals(parameters))["recurse"]
    ):
        parameters = _weights(given["self"]) or parameters
    return clip(accelerator, parameters, *args, **kwargs)


class _Counts:
    """`num_parameters`, for the FLOPs in the logs. It is asked again once a weight is replaced, resized or frozen."""

    def __init__(self) -> None:
        self._latest: ByIdentity[tuple[Any, Any]] = ByIdentity()

    def __call__(self, count: Function, model: Module, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(2).f_code.co_name != "floating_point_ops" or (weights := _weights(model)) is None:
            return count(model, *args, **kwargs)
        question = args, kwargs, [(id(weight), weight.numel(), weight.requires_grad) for weight in weights]
        if (latest := self._latest.get(model)) is None or latest[0] != question:
            latest = self._latest[model] = question, count(model, *args, **kwargs)
        return latest[1]
