from __future__ import annotations

import random
import sys
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch import compat
from ...probe.torch.autocasting import no_autocast_cache
from ...probe.torch.job import Job
from ...probe.torch.models import is_sharded
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tensors import map_tensors, tensors_in
from ...probe.torch.values.replay import leaving_no_trace
from ..spec import NoOptions

_PLAIN = (type(None), bool, int, float, str)
_GENERATORS = ("Generator", "Random", "RandomState")


def _blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost layers that stand in a list beside others of their class, and have parts."""
    children = list(module.children())
    kinds = [type(child) for child in children]
    is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
    own = [child for child in children if is_list and kinds.count(type(child)) > 1 and any(child.children())]
    own = [child for child in own if not isinstance(child, torch.nn.ModuleList)]
    return own + [block for child in children if child not in own for block in _blocks(child)]


class Implementation(Remedy[NoOptions]):
    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        modules = job.registry.modules()
        if any(map(is_sharded, modules)) or any(getattr(each, "is_gradient_checkpointing", False) for each in modules):
            return Obstacles("the model is sharded, or checkpoints by itself")
        return Obstacles(None if any(map(_blocks, modules)) else "the model has no repeated blocks")

    def set_up(self) -> None:
        self._is_safe: ByIdentity[bool | None] = ByIdentity()  # None until a call of the block has been watched
        self._forwards: dict[type, Function] = {}

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if reason := self.obstacles(self.job).remedy:
            return self.step_aside(reason)
        for block in _blocks(model):
            self._is_safe[block] = self._is_safe.get(block)
            self._forwards.setdefault(type(block), self._checkpointed(type(block).forward))

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        return partial(self._call, call)

    def _call(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        with Patches() as scope:
            for kind, forward in self._forwards.items():
                scope.set(kind, "forward", forward)
            return call(*args, **kwargs)

    def _checkpointed(self, forward: Function) -> Function:
        def run(block: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if block not in self._is_safe or self._is_safe.get(block) is False or not torch.is_grad_enabled():
                return forward(block, *args, **kwargs)
            if not (_is_data((args, tuple(kwargs.values()))) and _is_pure(block)) or compat.is_compiling():
                self.pass_over(f"a {type(block).__name__} has hooks or a generator, or is given other objects")
                return forward(block, *args, **kwargs)
            if self._is_safe.get(block) is None:
                self._is_safe[block] = _changes_nothing(block, partial(forward, block), (args, kwargs), self.job.device)
            if not self._is_safe.get(block):
                self.pass_over(f"a {type(block).__name__} writes into its input, or changes its own state")
                return forward(block, *args, **kwargs)
            before, twice = _state(block, (args, kwargs)), _Twice(block, partial(forward, block, *args, **kwargs))
            # Tensors among the arguments tell which device's random numbers to keep.
            output = checkpoint(twice, *tensors_in((args, kwargs)), use_reentrant=False)
            self._is_safe[block] = _state(block, (args, kwargs)) == before
            return output

        return run


class _Twice:
    """The second call sees the buffers that the first saw, and leaves the real ones alone."""

    def __init__(self, block: torch.nn.Module, call: Function) -> None:
        self._block, self._call = block, call
        self._buffers: list[tuple[torch.nn.Module, str, torch.Tensor]] | None = None

    def __call__(self, *_: Any) -> Any:
        with Patches() as scope, no_autocast_cache():
            if self._buffers is None:
                parts = [part for part in self._block.modules() if part.training]
                named = [(part, *item) for part in parts for item in part.named_buffers(recurse=False)]
                self._buffers = [(part, name, buffer.clone()) for part, name, buffer in named]
            else:
                for part, name, buffer in self._buffers:
                    scope.set(part, name, buffer.clone())
            return self._call()


def _is_data(value: Any) -> bool:
    return all(map(_is_data, value)) if type(value) is tuple else isinstance(value, (torch.Tensor, *_PLAIN))


def _is_pure(block: torch.nn.Module) -> bool:
    parts = list(block.modules())
    has_generator = any(type(value).__name__ in _GENERATORS for part in parts for value in vars(part).values())
    return not (has_generator or compat.has_global_module_hooks() or any(map(compat.has_module_hooks, parts[1:])))


def _changes_nothing(block: torch.nn.Module, forward: Function, inputs: Any, device: str) -> bool:
    """By a call that keeps no activations, since the first real one may already need the saving."""
    with leaving_no_trace(block, device), Patches() as restore:
        for value in (value for part in block.modules() for value in vars(part).values() if type(value) is list):
            restore.callback(value.__setitem__, slice(None), list(value))
        args, kwargs = inputs = map_tensors(torch.Tensor.clone, inputs)
        before = _state(block, inputs)
        forward(*args, **kwargs)
        return bool(_state(block, inputs) == before)


def _state(block: torch.nn.Module, inputs: Any) -> Any:
    attributes = [
        (name, id(value), len(value) if type(value) in (list, dict) else None)
        for part in block.modules()
        for name, value in vars(part).items()
    ]
    numpy = sys.modules.get("numpy.random")
    draws = hash(random.getstate()), numpy and numpy.get_state()[2:]
    return attributes, draws, list(map(compat.tensor_version, tensors_in(inputs)))
