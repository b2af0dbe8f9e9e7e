"""Watches the job as it runs under a twin's plan."""

from __future__ import annotations

import math
import os
import weakref
from typing import Any

import torch

from ... import wire
from ...core.patching import Function
from ..models import Model
from ..ranks import own_rank
from ..runner import SettingRunner
from ..taps import Tap
from ..tensors import DTYPE_NAMES, HALF, tensors_in
from . import chance
from .answers import with_answer
from .sketch import as_json, local, sample, sketch, thinned
from .state import lasting_tensors

_SEED = 0
_CALLS_SAMPLED = _TENSORS_SAMPLED = 4
_MOST_RECORDED_BYTES = 1 << 30
_SPARE_MEMORY = 0.03
_LABELS = (torch.int64, torch.int32, torch.bool)  # narrower integers hold pixels or sound


class Twin(Tap):
    def __init__(self, runner: SettingRunner, plan: wire.Conditions) -> None:
        job = runner.job
        self._runner, self._job, self._plan = runner, job, plan
        self._steps: list[wire.TwinStep] = []
        self._step, self._calls = wire.TwinStep(), 0
        self._is_detailed, self._done, self._scale = True, 0, 1.0
        self._skipped = ""
        self._start: dict[str, torch.Tensor] | None = None
        self._held: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # the weight, and its first value
        self._weights: dict[str, torch.Tensor] = {}  # whose gradients are followed
        self._gradients: dict[str, torch.Tensor] = {}
        self._undone: dict[str, torch.Tensor] = {}
        self._fetched: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._batches = self._recorded_bytes = self._epochs = 0
        chance.seed_everything(_SEED)
        chance.fix_entropy(job.patches, overrides_seeds=plan.batches is not None)
        chance.seed_batches(job.patches)
        job.precision.recasts_in_place, job.precision.recasts_all = plan.widens, plan.recasts_all
        if plan.steady:
            runner.active.replace_for_good(chance.steady_operators())

    def follow(self, order: wire.FollowTwin) -> wire.Steps[wire.TwinSteps]:
        if self._start is None:
            self._begin()
        if order.other_draws:
            chance.seed_everything(_SEED + 1000 + own_rank())
        self._is_detailed, self._skipped = order.detailed, order.skipped or ""
        scaling = self._job.precision.scaling
        for _ in range(order.steps):
            yield
            self._done += 1
            self._step.skipped = (scaling.scale() or math.inf) < self._scale
            self._step.hides_inputs = not self._calls and bool(self._step.losses)
            self._steps.append(self._step)
            self._step, self._calls = wire.TwinStep(), 0
            self._hold_weights()
        steps, self._steps = self._steps, []
        return wire.TwinSteps(steps, self._movements() if order.tensors else {}, self._epochs, self._runner.problem)

    def skips_update(self) -> bool:
        return self._skipped[self._done : self._done + 1] == "x"

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            step = self._step
            self._calls += 1
            if not self._plan.autotunes:
                torch.backends.cudnn.benchmark = False
            if self._plan.steady:
                chance.steady_layers(module)
            if self._is_detailed and self._calls == 1:
                step.inputs = _sketches((args, kwargs))
                kinds = (values.dtype for values in _values((args, kwargs)))
                step.read = hash(tuple(tuple(each) for each, kind in zip(step.inputs, kinds) if kind in _LABELS))
            if not self._is_detailed or self._calls > _CALLS_SAMPLED or self._job.backward_passes:
                return call(*args, **kwargs)
            output, answer = with_answer(call, *args, **kwargs)
            step.answers += [answer] if answer else []
            for values in () if answer else _values(output)[:_TENSORS_SAMPLED]:
                (step.labels if values.dtype in _LABELS else step.outputs).append(as_json(sample(values)))
                step.sizes.append(values.numel())
            return output

        return watched

    def after_backward(self, losses: list[torch.Tensor]) -> None:
        self._scale = scale = self._job.precision.scaling.scale() or 1.0
        total = sum(abs(float(values.float().mean())) for values in _values(losses)) / scale
        self._step.losses.append(total if math.isfinite(total) else None)
        for name, weight in self._weights.items() if self._is_detailed else ():
            if weight.grad is not None and (values := local(weight.grad)) is not None:
                self._gradients[name] = self._gradients.get(name, 0) + sketch(values) / scale

    def fetch(self, fetch: Function, iterator: Any) -> Any:
        fetched = self._fetched.get(iterator, 0)
        try:
            if fetched == self._plan.epoch_batches:
                raise StopIteration
            batch = self._recorded(fetch(iterator))
        except StopIteration:
            self._fetched[iterator], self._epochs = 0, self._epochs + 1
            raise
        self._fetched[iterator] = fetched + 1
        if self._is_detailed:
            self._step.batches += _sketches(batch)
        return batch

    def _recorded(self, batch: Any) -> Any:
        """Where the data cannot be seeded, the first run's batches serve every later one."""
        if self._plan.batches is None:
            return batch
        self._batches += 1
        path = os.path.join(self._plan.batches, f"{own_rank()}.{self._batches}.pt")
        if os.path.exists(path):
            with open(path, "rb") as file:
                return torch.load(file, weights_only=False)
        if self._recorded_bytes < _MOST_RECORDED_BYTES:
            with open(path, "wb") as file:
                torch.save(batch, file)
                self._recorded_bytes += file.tell()
        return batch

    def _begin(self) -> None:
        # Ranks that drew the same numbers would agree even if nothing were exchanged.
        if own_rank() and torch.initial_seed() == _SEED:
            chance.seed_everything(_SEED + own_rank())
        for model in self._job.registry.models() if self._plan.widens else ():  # or they would round a nudge away
            module, weight = model.reference(), model.weight
            if module is not None and weight is not None and weight.dtype in HALF and not model.has_gradient_hooks:
                self._job.precision.recasting.cast_in_place(module, weight.dtype, torch.float32, everywhere=False)
        tensors = lasting_tensors(self._job.registry)
        generator = torch.Generator().manual_seed(_SEED)
        self._start, has_room = {}, self._plan.hold and _are_small_for_their_gpu(list(tensors.values()))
        for name, tensor in tensors.items():
            values = local(tensor)
            if values is None:
                continue
            if self._plan.nudge and isinstance(tensor, torch.nn.Parameter) and values.is_floating_point():
                # A large value is an offset, whose rounding is a fault to find and no excuse.
                noise = torch.randn(values.shape, generator=generator, device="cpu").to(values.device)
                values.data.add_(self._plan.nudge * noise * values.abs().clamp(max=1))
            if self._plan.hold and tensor.requires_grad:
                self._held[name] = tensor, values.to(values.device if has_room else "cpu", copy=True)
            if tensor.requires_grad and (self._plan.hold or not self._job.registry.optimizers()):
                self._weights[name] = tensor
            self._start[name] = sketch(values)

    def _hold_weights(self) -> None:
        """Every step starts from the first weights, so that no difference can grow from one step to the next."""
        for name, (tensor, first) in self._held.items():
            values = local(tensor)
            if values is not None and self._start is not None:
                self._undone[name] = self._undone.get(name, 0) + sketch(values) - self._start[name]
                values.data.copy_(first)

    def _movements(self) -> dict[str, wire.Movement]:
        found: dict[str, wire.Movement] = {}
        for name, tensor in lasting_tensors(self._job.registry).items():
            values = local(tensor)
            if values is not None and self._start is not None and name in self._start:
                end = sketch(values)
                found[name] = wire.Movement(
                    as_json(end - self._start[name].to(end.device) + self._undone.get(name, 0)),
                    tensor.requires_grad,
                    DTYPE_NAMES.get(tensor.dtype, "") if isinstance(tensor, torch.nn.Parameter) else "",
                    gradients=as_json(self._gradients[name]) if self._plan.hold and name in self._gradients else [],
                    size=values.numel(),
                )
        # A script that times forward and backward passes moves no weight. Its gradients stand for the updates.
        if not any(entry.learns and any(entry.moved) for entry in found.values()):
            for name in self._gradients.keys() & found.keys():
                found[name].moved, found[name].is_gradient = as_json(self._gradients[name]), True
        return found


def _are_small_for_their_gpu(tensors: list[torch.Tensor]) -> bool:
    """Copying weights back from the host can take longer than the step."""
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda and tensor.requires_grad]
    size = sum(tensor.numel() * tensor.element_size() for tensor in on_gpu)
    return bool(on_gpu) and size < _SPARE_MEMORY * torch.cuda.mem_get_info(on_gpu[0].device)[0]


def _values(value: Any) -> list[torch.Tensor]:
    return [values for values in map(local, tensors_in(value)) if values is not None]


def _sketches(value: Any) -> list[list[float | None]]:
    return [as_json(sketch(thinned(values))) for values in _values(value)]
