"""Watches the job as it runs under a twin's plan. The adapter shows it the state before each call that learns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import wire
from ..core import chance
from ..core.patching import Patches
from .arrays import as_json, dtype_name, numpy, on_host, sample, sketch

_OUTPUTS_SAMPLED = 4
_SMALLEST_BACKOFF = 1.1


class Variable(NamedTuple):
    array: Any
    is_weight: bool


class Twin:
    def __init__(self, plan: wire.Conditions, has_scaler: Callable[[], bool]) -> None:
        self._plan, self._has_scaler = plan, has_scaler
        self._step, self._done = wire.TwinStep(), 0
        self._steps: list[wire.TwinStep] = []
        self._is_detailed, self._is_last, self._skipped = True, False, ""
        self._start: dict[str, Any] = {}  # sketches
        self._undone: dict[str, Any] = {}
        self._kept: dict[str, Any] = {}  # values to go back to
        self._latest: dict[str, Any] = {}
        self._scalars: list[float] = []
        self._has_backed_off = False
        self._movements: dict[str, wire.Movement] = {}
        chance.seed(0)
        chance.fix_entropy(Patches(), overrides_seeds=plan.batches is not None)

    def follow(self, order: wire.FollowTwin, problem: Callable[[], str | None]) -> wire.Steps[wire.TwinSteps]:
        if order.other_draws:
            chance.seed(1000)
        self._is_detailed, self._steps, self._skipped = order.detailed, [], order.skipped or ""
        for number in range(order.steps):
            self._is_last = order.tensors and number == order.steps - 1
            yield
            self._steps.append(self._step)
            self._step, self._done = wire.TwinStep(), self._done + 1
        return wire.TwinSteps(self._steps, self._movements if order.tensors else {}, 0, problem())

    def before_update(self, state: dict[str, Variable]) -> dict[str, Any]:
        """Gives the values with which to go on instead, by name."""
        weights = {name: each.array for name, each in state.items() if each.is_weight}
        changes = self._begin({name: array for name, array in weights.items() if name not in self._start})
        if self._was_skipped(self._done - 1):
            changes.update({name: self._kept[name] for name in state if name in self._kept})
        if self._was_skipped(self._done):
            self._kept.update({name: on_host(changes.get(name, each.array)).copy() for name, each in state.items()})
        if self._is_detailed and weights:
            self._note_skip(*min(weights.items(), key=lambda item: math.prod(item[1].shape)))
        for name, array in weights.items() if self._plan.hold or self._is_last else ():
            moved = sketch(changes.get(name, array)) - self._start[name] + self._undone.get(name, 0)
            self._movements[name] = wire.Movement(as_json(moved), True, dtype_name(array.dtype) or "")
            if self._plan.hold:
                self._undone[name], changes[name] = moved, self._kept[name]
        return changes

    @property
    def must_skip(self) -> bool:
        return self._was_skipped(self._done)

    def note_scalars(self, scalars: list[float]) -> None:
        """A loss scale that the script keeps by itself is among them, and falls as it skips an update."""
        self._has_backed_off = any(
            before >= _SMALLEST_BACKOFF * now and now >= 1 for before, now in zip(self._scalars, scalars)
        )
        self._scalars = scalars

    def note_inputs(self, arrays: Iterable[Any]) -> None:
        if self._is_detailed and not self._step.inputs:
            self._step.inputs = [as_json(sketch(array)) for array in arrays]

    def note_loss(self, loss: Any) -> None:
        value = abs(float(on_host(loss).astype("float64").mean()))
        self._step.losses.append(value if math.isfinite(value) else None)

    def note_outputs(self, arrays: list[Any]) -> None:
        if self._is_detailed:
            self._step.outputs += [as_json(sample(array)) for array in arrays[:_OUTPUTS_SAMPLED]]

    def _begin(self, weights: dict[str, Any]) -> dict[str, Any]:
        nudged, generator = {}, numpy.random.RandomState(0)
        for name, array in weights.items():
            values = on_host(array)
            if self._plan.nudge:
                # A large value is an offset, whose rounding is a fault to find and no excuse.
                noise = generator.standard_normal(values.shape) * numpy.minimum(abs(values.astype("float64")), 1)
                nudged[name] = values = (values + self._plan.nudge * noise).astype(values.dtype)
            if self._plan.hold:
                self._kept[name] = values.copy()
            self._start[name] = sketch(values)
        return nudged

    def _was_skipped(self, step: int) -> bool:
        """By the other run's loss scale, so that this one must leave that update out too."""
        return step >= 0 and self._skipped[step : step + 1] == "x"

    def _note_skip(self, name: str, weight: Any) -> None:
        before, self._latest[name] = self._latest.get(name), on_host(weight).copy()
        may_skip = self._has_scaler() or self._has_backed_off
        if may_skip and self._steps and before is not None and (before == self._latest[name]).all():
            self._steps[-1].skipped = True
