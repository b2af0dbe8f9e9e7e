"""Repeats one model call, in part or wholly in fp32, to see where its error arises and what would cure it."""

from __future__ import annotations

import copy
import math
import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ... import wire
from ...core.frames import is_users
from ...core.patching import Function, Patches
from ..job import Job
from ..models import is_sharded, unwrapped
from ..operators import Operators
from ..ranks import rank_count
from ..tensors import map_tensors
from ..twin import chance
from ..twin.sketch import sample
from .in_fp32 import InFp32, Part
from .places import Places, values_in
from .ranges import is_broken

# A sound half-precision layer is off by under 2% of its output's spread.
_LARGE_ERROR = 0.05
_ERROR_LEFT = 0.25
_MOST_PARTS, _MOST_TRIED_ALONE = 4, 12
_MOST_LAYERS = 2000
_MASKED = -9e3


def can_repeat(module: torch.nn.Module) -> bool:
    """One rank alone must not repeat a collective."""
    exchanges = is_sharded(module) or any(isinstance(part, torch.nn.SyncBatchNorm) for part in module.modules())
    return not (rank_count() > 1 and exchanges)


@contextmanager
def leaving_no_trace(module: torch.nn.Module, device: str) -> Iterator[None]:
    """Random numbers, buffers and the layers' attributes are afterwards as they were."""
    with Patches() as restore, torch.no_grad():
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if device == "cuda":
            restore.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        if numpy := sys.modules.get("numpy.random"):
            restore.callback(numpy.set_state, numpy.get_state())
        for part in module.modules():
            restore.callback(_put_back, vars(part), dict(vars(part)))
            for name, buffer in part.named_buffers(recurse=False) if part.training else ():
                restore.callback(setattr, part, name, buffer)
                setattr(part, name, buffer.clone())
        # A cached cast would go unseen, and one made here would cut its weight out of the next backward pass.
        torch.clear_autocast_cache()
        restore.callback(torch.clear_autocast_cache)
        yield


def _put_back(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


class Replay:
    def __init__(self, job: Job, paths: dict[int, str], module: torch.nn.Module, call: Function, inputs: Any) -> None:
        self._job, self._paths, self._module, self._call, self._inputs = job, paths, module, call, inputs

    def once(self, mode: Any) -> Any:
        """A call may change its inputs, and fills a cache that it is given."""
        args, kwargs = map_tensors(torch.Tensor.clone, self._inputs)
        kwargs = {name: copy.deepcopy(value) if name == "past_key_values" else value for name, value in kwargs.items()}
        with leaving_no_trace(unwrapped(self._module), self._job.device), mode:
            return self._call(*args, **kwargs)

    def errors(self, deep: bool) -> tuple[list[tuple[str, float]], wire.Island | None]:
        """Each layer's against fp32, and with `deep` the smallest part whose fp32 removes most of the largest."""
        exact, (layers, mode) = self._layers(lambda _: True)[0], self._layers(lambda _: False)

        def error_with(parts: Collection[Part]) -> float:
            return max((error for _, error in _errors(exact, self._layers(parts.__contains__)[0])), default=0.0)

        errors = _errors(exact, layers)
        worst = max((error for _, error in errors), default=0.0)
        island = None
        if deep and _LARGE_ERROR < worst < math.inf:
            parts = _smallest(list(mode.first), lambda parts: error_with(parts) < _ERROR_LEFT * worst)
            island = _island(parts, mode, worst, error_with(parts)) if parts else None
        return [(path, error) for path, error in errors if error < math.inf], island

    def island_without_overflow(self) -> wire.Island | None:
        mode = self._mode(lambda _: False)
        self.once(mode)
        parts = _smallest(list(mode.first), lambda parts: not is_broken(self.once(self._mode(parts.__contains__))))
        return _island(parts, mode, None, 0.0) if parts else None

    def _mode(self, is_chosen: Callable[[Part], bool]) -> InFp32:
        return InFp32(Places(self._paths), self._job.device, is_chosen)

    def _layers(self, is_chosen: Callable[[Part], bool]) -> tuple[list[tuple[str, torch.Tensor]], InFp32]:
        """A sample of each layer's output, in the order in which they return."""
        samples: list[tuple[str, torch.Tensor]] = []
        mode = self._mode(is_chosen)

        def note(layer: torch.nn.Module, _: Any, output: Any) -> None:
            with torch._C.DisableTorchFunction():
                largest = max(values_in(output), key=torch.Tensor.numel, default=None)
                if largest is not None and id(layer) in self._paths and len(samples) < _MOST_LAYERS:
                    samples.append((self._paths[id(layer)], sample(largest).cpu()))

        with Patches() as scope:
            scope.callback(torch.nn.modules.module.register_module_forward_hook(note).remove)
            scope.enter_context(Operators(chance.steady_operators()))
            self.once(mode)
        return samples, mode


def _errors(exact: list[tuple[str, torch.Tensor]], other: list[tuple[str, torch.Tensor]]) -> list[tuple[str, float]]:
    found: dict[str, float] = {}
    for (path, ours), (same, theirs) in zip(exact, other):
        if path != same or ours.shape != theirs.shape:
            break  # the two calls took other ways
        kept = ours.isfinite() & (ours > _MASKED)
        ours, theirs = ours[kept], theirs[kept]
        if size := float((ours - ours.mean()).norm() if len(ours) > 1 else ours.norm()):
            found[path] = max(found.get(path, 0.0), float((theirs - ours).norm().nan_to_num(math.inf)) / size)
    return list(found.items())


def _smallest(parts: list[Part], cures: Callable[[Collection[Part]], bool]) -> list[Part]:
    """The shortest run of parts that cures, less those that it can do without. Empty if that is no small island."""

    def first_true(count: int, holds: Callable[[int], bool]) -> int:
        low, high = 0, count
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if holds(middle) else (middle + 1, high)
        return low

    if not cures(parts):
        return []
    run = parts[: first_true(len(parts), lambda end: cures(parts[:end]))]
    run = run[len(run) - first_true(len(run), lambda length: cures(run[len(run) - length :])) :]
    for part in run[1:-1] if len(run) <= _MOST_TRIED_ALONE else ():
        fewer = [other for other in run if other != part]
        run = fewer if cures(fewer) else run
    return run if len(run) <= _MOST_PARTS else []


def _island(parts: list[Part], mode: InFp32, error: float | None, left: float) -> wire.Island:
    lines = [part for part in parts if not isinstance(part, str)]
    modules = [part for part in parts if isinstance(part, str)]
    names = [sorted(mode.half_names[line]) for line in lines]
    in_library = not all(is_users(file) for file, _ in lines)
    return wire.Island(lines, modules, mode.first[parts[0]], error, left, names, in_library)
