"""Tells the core what a PyTorch script does, and carries out ampdoctor's orders in it."""

from __future__ import annotations

import copy
import gc
import math
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import wire
from ..core.adapter import Adapter, Surroundings, pass_steps
from ..core.channel import Ranks
from ..core.clocks import now
from ..core.device import Device
from ..core.loop import CallPrecision, Kind
from ..core.patching import Function
from ..core.steps import BACKWARD
from . import compat, environment, generation, holders, hooks, profiling, script
from .call_sites import CallSites
from .devices import device_of
from .loaders import Loaders
from .markers import CudaMarkers
from .models import Model
from .origins import Origins
from .queues import InputQueue
from .ranks import job_ranks, own_rank
from .remedy import implementation
from .runner import Listener, SettingRunner
from .taps import StepContext, module_paths
from .tensors import tensors_in, weights_of
from .threads import thread_name
from .twin.run import Twin
from .values import inspecting, memory
from .values.derivatives import Derivatives
from .values.rounding import Rounding
from .values.stale_casts import StaleCasts

_MOST_CALLS_ELSEWHERE, _FEWEST_CALLS = 0.05, 50
_EARLY_STEPS = 6
_LOSSES_KEPT = 16  # of a block. More would pass for a leak


class TorchAdapter(Adapter, Listener):
    def __init__(self, measuring: wire.Measuring, surroundings: Surroundings) -> None:
        self.runner = SettingRunner(self, measuring=True, thread=measuring.thread)
        self.job = job = self.runner.job
        super().__init__("torch", measuring, surroundings, CudaMarkers(job, surroundings.clocks))
        job.any_module = measuring.any_module
        job.precision.scaling.librarys_scale = lambda: library.loss_scale() if (library := self.library) else None
        self._loaders, self._origins = Loaders(job), Origins(job)
        self._stale_casts, self._call_sites = StaleCasts(job), CallSites(job)
        self._is_dry_run = self._takes_gradients = False
        self._prompts: int | None = None
        self._calls_elsewhere = 0
        self._scaled_losses: deque[torch.Tensor] | None = None
        self._finite: inspecting.FiniteWatch | None = None
        self._rounding: Rounding | None = None
        self._derivatives: Derivatives | None = None
        self._ledger: memory.Ledger | None = None
        job.patches.wrap(torch, "save", self._save)
        self._context = StepContext(self.runner, self.timer, self.user_timers, surroundings.folder)
        self._queue = InputQueue(self._context)
        self._optimizer_kinds: dict[int, Kind] = {}
        hooks.install(self.runner, whole_generate=not measuring.any_module, late=surroundings.status is None)
        self._twin = Twin(self.runner, measuring.twin) if measuring.twin else None
        if measuring.follows_memory and compat.can_follow_storages():
            self._ledger = job.patches.enter_context(memory.Ledger(job))
        self._context.tap = self._first_steps = inspecting.FirstStepsWatch(job) if measuring.follows_values else None
        self.start()

    def device(self) -> Device:
        return device_of(self.job.device, self.job.device_index)

    def switch(self, setting: wire.Setting) -> None:
        self.runner.switch(setting)

    def environment(self) -> wire.Environment:
        return environment.fingerprint(self.job.device, self.job.device_index)

    def script(self) -> wire.Script:
        described = script.describe(self.job, self._loaders.first, self._origins, self.loop.is_in_step)
        return replace(
            described,
            calls=self._call_sites.calls(),
            loop_site=self._call_sites.loop_site,
            prompts=self._prompts,
            queue=self._queue.site,
            takes_gradients=self._takes_gradients,
            thread=self.measuring.thread,
            stale_casts_at=self._stale_casts.site,
        )

    def ranks(self) -> Ranks | None:
        return job_ranks()

    def loader_position(self, loader: Any) -> tuple[int, int] | None:
        return self._loaders.position(loader)

    def job_steps(self) -> int | None:
        return script.trainers_steps() or super().job_steps()

    def unavailable(self) -> dict[str, str]:
        has_fp16 = compat.can_autocast_to_fp16(self.job.device)
        return {} if has_fp16 else {"fp16": "this torch has no fp16 autocast on this device"}

    def phases(self) -> list[wire.Phase]:
        return self.loop.phases(self.job.precision.tf32.scripts)

    def mark_step(self) -> None:
        if self.job.busy or self.runner.thread.is_elsewhere():
            self.loop.manual = True
        else:
            super().mark_step()

    def next_step(self) -> None:
        self.job.precision.switches.next_step()
        super().next_step()

    def boundary_outside_model(self) -> None:
        self.hold_autocast_without_model()
        self.boundary()
        self.job.precision.autocasting.refresh_held()

    def hold_autocast_without_model(self) -> None:
        """A loop of plain functions has no model call around which a variant could put its autocast."""
        if not self.job.registry.models():
            self.job.device = "cuda" if torch.cuda.is_initialized() else "cpu"
            self.job.precision.autocasting.held_for = self.job.device

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None:
        # Keras calls its layers on tensors without data to learn their shapes.
        self._is_dry_run = not self.loop.step_count and _lacks_data(*inputs)
        if self._is_dry_run:
            return
        self._count_optimizers()
        if self._calls_elsewhere:
            self._check_threads()
        if self.loop.step_count < _EARLY_STEPS:
            self._stale_casts.before_model(model)
            self._queue.forget_before("model")
        self.model_begins(model.number, (model.name, model.size), module.training, torch.is_grad_enabled())
        if 0 < self.loop.step_count < _EARLY_STEPS and not self.timer.in_foreign_call:
            began = now()
            self._call_sites.note(model, module)
            self.user_timers.paused += now() - began
        if self.timer.wants_shapes:
            self.timer.note_shapes(_shapes_of(*inputs))

    def called_elsewhere(self, module: torch.nn.Module) -> None:
        self._calls_elsewhere += any(model.reference() is module for model in self.job.registry.models())
        if self._calls_elsewhere > _FEWEST_CALLS:
            self._check_threads()

    def trains_elsewhere(self) -> None:
        if self.measuring.thread is None:
            self.start_over(wire.Outgrown(BACKWARD, thread_name()))

    def _check_threads(self) -> None:
        """A trainer's step is its own thread's, whatever actors or evaluators do beside it."""
        is_shared = self._calls_elsewhere > _MOST_CALLS_ELSEWHERE * max(_FEWEST_CALLS, self.user_timers.calls)
        if is_shared and not (self.job.trains or self.job.registry.optimizers()):
            self.refuse(wire.SEVERAL_THREADS)

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        if self.timer.in_foreign_call:
            return call
        call = self._context.tap.around_model(model, module, call) if self._context.tap else call
        return inspecting.failing_if_broken(call) if self.loop.finder.may_be_stalled else call

    def is_outside_step(self) -> bool:
        return self.timer.in_foreign_call

    def looks_inside(self) -> bool:
        return self._context.tap is not None or self.loop.finder.may_be_stalled

    def after_model(self, precision: CallPrecision) -> None:
        if self._is_dry_run:
            return
        self.user_timers.work_queued()
        # A remedy may replay the model without running its Python.
        if not (self.timer.in_foreign_call or self.runner.active.remedies):
            self.loop.note_precision(self.as_library_has_it(precision))

    def after_backward(self, losses: Any) -> None:
        self.user_timers.work_queued()
        if self._context.tap is not None:
            self._context.tap.after_backward(tensors_in(losses))
        if self._scaled_losses is not None:  # read after the block, so that nothing waits for the device
            self._scaled_losses += [loss.detach() for loss in tensors_in(losses) if loss.numel() == 1]
        self._queue.forget_before("backward")
        self.closed(self.loop.backward_done())

    def after_grad(self, losses: Any) -> None:
        self._takes_gradients = True
        if self._twin is not None:
            self._twin.after_backward(tensors_in(losses))

    def skips_update(self) -> bool:
        return self._twin is not None and self._twin.skips_update()

    def after_update(self, optimizer: Any) -> None:
        self.user_timers.work_queued()
        self._stale_casts.note_update()
        inner = getattr(optimizer, "optimizer", optimizer)
        number = self.job.registry.optimizer_number(inner)
        if number not in self._optimizer_kinds:
            self._optimizer_kinds[number] = type(inner).__name__, sum(weight.numel() for weight in weights_of(inner))
        self._count_optimizers()
        self.closed(self.loop.update_done(number, self._optimizer_kinds[number]))

    def update_skipped(self, optimizer: Any) -> None:
        self.job.precision.scaling.skipped += 1
        self.after_update(optimizer)

    def around_loader(self, fetch: Function, iterator: Any) -> Any:
        self._queue.forget_before("loader")
        self.timer.loader_passes += self._loaders.note_fetch(iterator)
        if self.loop.step_count < _EARLY_STEPS and self.measuring.cycle is None:
            fetch = partial(self._loaders.watched, fetch)
        batch = self.timer.fetch(partial(self._twin.fetch, fetch) if self._twin else fetch, iterator)
        return self.timer.same_batches.instead_of(batch, id(compat.dataset_of(iterator)))

    def around_generate(self, generate: Function, model: Any, args: Any, kwargs: Any) -> Any:
        prompts = generation.prompts_of(args, kwargs)
        self.generates = True
        while True:
            # A call fills the cache that it is given.
            copied = generation.caches_in(kwargs) if self.measuring.repeat_generate else ()
            output = generate(*args, **{**kwargs, **{name: copy.deepcopy(kwargs[name]) for name in copied}})
            if not (self.timer.in_foreign_call or self.job.trains):
                self._prompts = None if prompts is None else len(prompts)
                self.timer.tokens += generation.new_tokens(model, prompts, output)
            if not self.measuring.repeat_generate:
                return output

    def draw_batches_of(self, round_: int) -> None:
        torch.manual_seed(self.timer.same_batches.begin(round_, own_rank()))

    def time_block(self, order: wire.TimeBlock) -> wire.Steps[wire.BlockResult]:
        yield from pass_steps(order.settle)
        self.device().synchronize()
        scaling, remedies = self.job.precision.scaling, self.runner.active
        scale, skipped, queued = scaling.scale(), scaling.skipped, self._loaders.ready_batches()
        passed_over = self.loop.finder.passed_over
        self._scaled_losses = None if scale is None else deque(maxlen=_LOSSES_KEPT)
        self._queue.begin_block()
        result = yield from self.timer.time_block(order.steps)
        losses, self._scaled_losses = self._scaled_losses, None
        return replace(
            self._queue.with_its_wait(replace(result, queued=(queued, self._loaders.ready_batches()))),
            peak_bytes=result.peak_bytes - self.job.precision.recasting.shadowed_bytes(),
            skipped=max(scaling.skipped - skipped, _halvings(scale, scaling.scale(), order.steps)),
            profiling=compat.is_profiling(),
            weights_finite=inspecting.are_weights_finite(self.job) and inspecting.are_statistics_finite(self.job),
            broken_losses=inspecting.count_broken(list(losses or ())),
            passed_over=self.loop.finder.passed_over - passed_over,
            problem=self.runner.problem,
            edit_obstacles={each.name: each.edit_obstacle for each in remedies.remedies if each.edit_obstacle},
        )

    def profile(self, order: wire.Profile) -> wire.Steps[wire.Trace]:
        return profiling.profile(self._context, order)

    def check_finite(self, order: wire.CheckFinite) -> wire.Steps[wire.Finiteness]:
        self._finite = inspecting.FiniteWatch(self.job, order.deep, self.loop.step_count)
        return self._finite.follow(self._context, order.steps, self.loop.finder)

    def inspect(self, order: wire.Inspect) -> wire.Steps[wire.Inspection]:
        self._rounding = Rounding(module_paths(self.job), self.job, order.deep)
        self._derivatives = Derivatives(self._rounding.places.paths, self.job) if order.derivatives else None
        step = self.loop.step_count
        found = yield from inspecting.inspect(self._context, order, step, self._rounding, self._derivatives)
        return replace(found, stale_casts=self._stale_casts.site is not None)

    def measure_memory(self, order: wire.MeasureMemory) -> wire.Steps[wire.Memory]:
        yield from pass_steps(order.settle)
        return (yield from memory.measure(self._context))

    def fill_in(self, status: wire.Status) -> None:
        super().fill_in(status)
        status.calls_elsewhere = self._calls_elsewhere
        status.overflow = self._finite.first if self._finite else None
        if status.overflow is None and self._rounding:
            found = inspecting.cause_of_end(self._rounding, self._derivatives)
            status.overflow = found and replace(found, step=self.loop.step_count)
        if self._first_steps and (first := self._first_steps.overflow):
            status.overflow, status.observed = first, self.observation()
        if self._ledger is not None and status.error and status.memory is None:
            self._ledger.take_stock()
            status.memory, status.observed = self._ledger.use(), self.observation()

    def find_holders(self, order: wire.FindHolders) -> wire.Steps[wire.Holders]:
        return holders.find(order)

    def find_obstacles(self, order: wire.FindObstacles) -> wire.Steps[wire.Obstacles]:
        yield from ()
        found = {name: implementation(name).obstacles(self.job) for name in order.remedies}
        return wire.Obstacles(
            {name: each.remedy for name, each in found.items() if each.remedy},
            {name: each.edit for name, each in found.items() if each.edit},
        )

    def locate(self, order: wire.Locate) -> wire.Steps[wire.Sites]:
        yield from ()
        return wire.Sites(self._origins.of_layers(order.layers))

    def follow_twin(self, order: wire.FollowTwin) -> wire.Steps[wire.TwinSteps]:
        assert self._twin is not None
        self._context.tap = self._twin
        return self._twin.follow(order)

    def forget(self, order: wire.Forget) -> wire.Steps[wire.Done]:
        self.runner.forget_all_but(order.kept)
        gc.collect()
        torch.cuda.empty_cache()
        yield from ()
        return wire.Done()

    def _save(self, save: Function, *args: Any, **kwargs: Any) -> Any:
        if self.timer.in_foreign_call or self.job.busy or self.runner.thread.is_elsewhere():
            return save(*args, **kwargs)
        self.timer.foreign(True)
        try:
            return save(*args, **kwargs)
        finally:
            self.timer.foreign(False)

    def _count_optimizers(self) -> None:
        if self.loop.finder.cycle is None:
            self.loop.finder.optimizers = len(self.job.registry.optimizers())


def _shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Size, ...]:
    is_one_tensor = len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor
    return tuple([each.shape for each in (args if is_one_tensor else tensors_in((args, kwargs))) if not each.is_nested])


def _lacks_data(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given = [*args, *kwargs.values()]
    items = [item for each in given for item in (each if type(each) in (list, tuple) else [each])]
    return any(type(each).__name__ == "KerasTensor" for each in items) or any(
        each.is_meta for each in tensors_in(given)
    )


def _halvings(before: float | None, after: float | None, steps: int) -> int:
    """A fused optimizer skips on the device, where only the falling scale shows it."""
    if before is None or after is None or after > before:
        return 0
    return steps if after == 0 else min(steps, round(math.log2(before / after)))
