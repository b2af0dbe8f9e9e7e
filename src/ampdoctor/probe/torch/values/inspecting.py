"""Carries out the orders that look at a step's values."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any

import torch

from ... import wire
from ...core.frames import user_site
from ...core.patching import Function
from ...core.steps import StepFinder
from .. import compat
from ..job import Job
from ..models import Model
from ..taps import StepContext, Tap, module_paths
from .derivatives import Derivatives
from .places import not_finite, place_at, values_in
from .ranges import Ranges, is_broken
from .replay import Replay, can_repeat
from .rounding import Rounding, flushed_eps


class FiniteWatch(Tap):
    def __init__(self, job: Job, deep: bool, step: int) -> None:
        self.first: wire.Overflow | None = None
        self._job, self._deep, self._step = job, deep, step

    def follow(self, context: StepContext, steps: int, finder: StepFinder) -> wire.Steps[wire.Finiteness]:
        scaling, skipped = self._job.precision.scaling, 0
        passed_over, passed_over_in = finder.passed_over, None
        for _ in range(steps):
            before, scale = scaling.skipped, scaling.scale()
            yield from context.tapped_step(self)
            skipped += scaling.skipped > before or (scaling.scale() or 0) < (scale or 0)
            if passed_over_in is None and finder.passed_over > passed_over:
                passed_over_in = self._step
            self._step += 1
        return wire.Finiteness(self.first is None, self.first, skipped, passed_over_in)

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            if self.first is None and is_broken(output):
                self._blame(model.path or model.name)
                if self._deep and can_repeat(module):
                    # The script may exit as soon as it sees this output.
                    self._look_inside(module, call, (args, kwargs))
            elif self.first is None and (norm := _with_infinite_variance(module)):
                place = place_at(user_site(), module_paths(self._job).get(id(norm)), "batch_norm")
                self.first = wire.Overflow(place, dtype="fp16", step=self._step, in_statistics=True)
            return output

        return watched

    def after_backward(self, losses: list[torch.Tensor]) -> None:
        scale = self._job.precision.scaling.scale()
        has_collapsed = self._deep and scale is not None and scale < 1
        if self.first is None and (has_collapsed or not all(bool(loss.detach().isfinite().all()) for loss in losses)):
            self._blame(None)

    def _blame(self, module: str | None) -> None:
        self.first = wire.Overflow(place_at(user_site(), module), step=self._step)

    def _look_inside(self, module: torch.nn.Module, call: Function, inputs: Any) -> None:
        paths = module_paths(self._job)
        replay, ranges = Replay(self._job, paths, module, call, inputs), Ranges(paths)
        with contextlib.suppress(Exception):  # the user's model may fail in any way when it is called again
            replay.once(ranges)
            if ranges.overflow:
                self.first = replace(ranges.overflow, step=self._step)
                self.first = replace(self.first, island=replay.island_without_overflow())


def _with_infinite_variance(module: torch.nn.Module) -> torch.nn.Module | None:
    """Training goes on as before with such a norm, and only evaluation suffers."""
    for part in module.modules():
        variance = dict(part.named_buffers(recurse=False)).get("running_var")
        if any(values.dtype is torch.float16 and bool(values.isinf().any()) for values in values_in(variance)):
            return part
    return None


class FirstStepsWatch(FiniteWatch):
    """Also watches each operator from the first model call on, since the loss may never get to a backward pass."""

    def __init__(self, job: Job) -> None:
        super().__init__(job, True, 0)
        self._ranges: Ranges | None = None

    @property
    def overflow(self) -> wire.Overflow | None:
        located = self._ranges and self._ranges.overflow
        if self.first and self.first.place.op:
            return self.first
        return replace(located, step=0) if located and not located.backward else self.first

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        ranges = self._ranges = self._ranges or self._job.patches.enter_context(Ranges({}))
        ranges.places.paths.update(module_paths(self._job))
        checked = super().around_model(model, module, call)

        def watched(*args: Any, **kwargs: Any) -> Any:
            output = checked(*args, **kwargs)
            ranges.note_output(output)
            return output

        return watched


class EveryBatchSkipped(BaseException):
    """No `Exception`, since the loop may well catch those and go on."""

    __module__ = "ampdoctor"


def failing_if_broken(call: Function) -> Function:
    """Ends a script that passes over each batch whose loss is not finite, and so would never finish its step."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if is_broken(output) or any(bool(values.max() == -math.inf) for values in values_in(output)):
            raise EveryBatchSkipped("the model's output is not finite, and the script no longer trains")
        return output

    return checked


def count_broken(losses: list[torch.Tensor]) -> int:
    try:
        return len(not_finite(losses))
    except RuntimeError:  # the output of a CUDA graph that has run again since
        return 0


def are_weights_finite(job: Job) -> bool:
    weights = [model.weight for model in job.registry.models() if model.weight is not None]
    plain = [weight.detach() for weight in weights if type(weight) is torch.nn.Parameter and not weight.is_meta]
    try:
        return not job.trains or all(bool(weight.sum(dtype=torch.float32).isfinite()) for weight in plain)
    except RuntimeError:  # a sharded weight whose storage is freed
        return True


def are_statistics_finite(job: Job) -> bool:
    variances = [model.running_variance for model in job.registry.models()] if job.trains else []
    return not any(bool(variance.isnan().any()) for variance in variances if variance is not None)


def inspect(
    context: StepContext, order: wire.Inspect, step: int, watch: Rounding, derivatives: Derivatives | None
) -> wire.Steps[wire.Inspection]:
    job = context.job
    tap = _Inspector(job, watch, derivatives, order)
    with watch, derivatives or contextlib.nullcontext():
        yield from context.tapped_step(tap)
    overflow = watch.overflow
    if derivatives and (derivatives.cause or (overflow and overflow.backward)):
        overflow = derivatives.cause  # any other infinity of the backward pass did no harm
    return wire.Inspection(
        step,
        watch.ranges(),
        overflow and replace(overflow, step=step),
        tap.errors,
        watch.flushed,
        watch.lost_average(),
        watch.scaled_edit,
        job.precision.scaling.scale(),
        flushed_eps(job),
        tap.island,
        list(watch.half_lines),
        watch.unmoved(),
        watch.scaled_update,
        watch.unscaled_backward,
    )


def cause_of_end(watch: Rounding, derivatives: Derivatives | None) -> wire.Overflow | None:
    """For a script that has stopped in an inspected step."""
    forward = watch.overflow if watch.overflow and not watch.overflow.backward else None
    return (derivatives.cause or forward or derivatives.unfinished) if derivatives else forward


class _Inspector(Tap):
    def __init__(self, job: Job, watch: Rounding, derivatives: Derivatives | None, order: wire.Inspect) -> None:
        self.errors: list[tuple[str, float]] = []
        self.island: wire.Island | None = None
        self._job, self._paths, self._watch, self._order = job, watch.places.paths, watch, order
        self._derivatives = derivatives
        self._repeated: set[int] = set()

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._order.errors and model.number not in self._repeated and can_repeat(module):
                self._repeated.add(model.number)
                with contextlib.suppress(Exception), compat.without_operator_watch():
                    errors, island = Replay(self._job, self._paths, module, call, (args, kwargs)).errors(
                        self._order.deep
                    )
                    self.errors, self.island = self.errors + errors, self.island or island
            output = call(*args, **kwargs)
            with compat.without_operator_watch():
                self._watch.note_output(output)
            return output

        return watched

    def after_backward(self, losses: list[torch.Tensor]) -> None:
        with compat.without_operator_watch():
            self._watch.after_backward()
            self._watch.note_losses(losses)
            if self._derivatives:
                self._derivatives.after_backward(losses)
