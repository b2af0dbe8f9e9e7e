"""Follows the outputs, the loss and the loss scale of the real job. Whatever fails in here only ends the watching."""

from __future__ import annotations

import atexit
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from ... import wire
from ...core.frames import user_site
from ...core.patching import Function, Patches
from ...core.status import headline_of
from .. import compat, hooks
from ..models import Model
from ..runner import Listener, SettingRunner
from ..taps import module_paths
from ..tensors import floats_in, map_tensors, tensors_in
from ..values.inspecting import are_weights_finite
from ..values.places import not_finite
from . import incident
from .incident import Call
from .readings import Readings
from .recording import Recording
from .snapshots import Snapshots

_OUTPUT, _LOSS, _SCALE = "the model's output is not finite", "the loss is not finite", "the loss scale has collapsed"
_GRADIENTS = "the loss is finite, and its gradients are not"
_UNFINISHED = "the job ended before the backward pass, with a value that is not finite"
# A value that is not finite spreads along its row, so one column of a large output is enough.
_MOST_VALUES = 1 << 20
_MOST_CALLS_A_STEP, _STEPS_TO_LOOK = 8, 3


def install(plan: wire.WatchPlan) -> None:
    watcher = Watcher(plan.folder)
    hooks.install(watcher.runner, late=True)
    atexit.register(watcher.at_exit)


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(watcher: Watcher, *args: Any) -> None:
        if watcher.is_on:
            try:
                method(watcher, *args)
            except Exception as error:
                watcher.is_on = False
                incident.tell(f"it has stopped watching ({headline_of(error)}). The job goes on.")

    return guarded


class Watcher(Listener):
    def __init__(self, folder: str) -> None:
        self.runner, self.is_on = SettingRunner(self, measuring=False), True
        self._job, self._folder, self._process = self.runner.job, folder, os.getpid()
        self._readings: Readings[tuple[str, list[Call]]] = Readings()
        self._snapshots = Snapshots()
        self._calls: list[Call] = []  # since the last backward pass
        self._sound_calls: list[Call] = []  # of the latest step with a finite loss
        self._output: torch.Tensor | None = None  # of the latest call. It is read only if no loss follows
        self._site: wire.Site | None = None
        self._step = 1
        self._open: tuple[str, Call] | None = None  # a fault that repeating the model's call did not explain
        self._live: Recording | None = None
        self._reading = Patches()

    @property
    def _sound_until(self) -> int:
        return self._sound_calls[-1].step if self._sound_calls else 0

    def looks_inside(self) -> bool:
        return self.is_on

    def trains_elsewhere(self) -> None:
        if not self._job.busy:
            self.runner.thread.claim()

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._before_call(module, (args, kwargs))
            output = call(*args, **kwargs)
            self._after_call(output)
            return output

        return watched if self.is_on or self._live else call

    def _before_call(self, module: torch.nn.Module, inputs: Any) -> None:
        if self._live is not None and not self.is_on:
            self._end_live()
        self._note_call(module, inputs)

    @_harmless
    def _note_call(self, module: torch.nn.Module, inputs: Any) -> None:
        self._read_output()
        self._look()
        device = self._job.device
        if device == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        generator = (
            torch.cuda.default_generators[self._job.device_index or 0] if device == "cuda" else torch.default_generator
        )
        state = generator.get_state()
        self._site = self._site or user_site()
        kept = map_tensors(torch.Tensor.detach, inputs)
        call = Call(self._step, module, kept, device, compat.autocast_dtype(device), module.training, state, self._site)
        self._calls = [*self._calls[1 - _MOST_CALLS_A_STEP :], call] if torch.is_grad_enabled() else [call]
        self._follow_live(call)
        self._step += not (self._job.backward_passes or torch.is_grad_enabled() or self._job.registry.optimizers())

    @_harmless
    def _after_call(self, output: Any) -> None:
        smallest = min((each for each in floats_in(output) if each.numel()), key=torch.Tensor.numel, default=None)
        if smallest is not None and type(smallest) is torch.Tensor and self._open is None:
            # Keeping a view of a large output would keep all of its memory.
            self._output = smallest.detach() if smallest.numel() <= _MOST_VALUES else smallest.detach()[..., :1].max()

    def _read_output(self) -> None:
        output, self._output = self._output, None
        if output is not None:
            self._readings.request(output.max() if output.dim() else output, (_OUTPUT, self._calls[-1:]))

    def after_backward(self, losses: Any) -> None:
        self._note_loss(losses)

    @_harmless
    def _note_loss(self, losses: Any) -> None:
        calls, self._calls, self._output = self._calls, [], None
        for loss in tensors_in(losses)[:1] if self._open is None else ():
            if loss.numel() == 1 and type(loss) is torch.Tensor:
                self._readings.request(loss.detach(), (_LOSS, calls))
        scalers = self._job.precision.scaling.scalers
        for scale in map(compat.scale_of, scalers[:1]) if self._open is None else ():
            if scale is not None:
                self._readings.request(scale, (_SCALE, calls))
        self._look()
        if not scalers and self.is_on and self._open is None:
            self._snapshots.take_if_due(self._job.registry.modules, self._step, self._sound_until)
        self._step += not self._job.registry.optimizers()

    def after_update(self, optimizer: Any) -> None:
        self._step += self._job.registry.optimizer_number(getattr(optimizer, "optimizer", optimizer)) == 0

    @_harmless
    def at_exit(self) -> None:
        if os.getpid() == self._process:
            self._read_output()
            self._look(wait=True)
            # A script may stop at a loss that it never takes the gradient of.
            unfinished = [call for call in self._calls if call.is_training and self._job.trains]
            for call in unfinished if self.is_on and self._open is None else ():
                self._job.busy = True
                if recording := _repeated(call, {}):
                    return self._report(_UNFINISHED, call, recording)
            if self.is_on and self._open is None and self._has_spoilt_gradients():
                self._job.busy = True
                self._report(_GRADIENTS, *self._in_backward_pass() or (self._sound_calls[-1], None))
            if self._open is not None and self.is_on:
                self._report(*self._open, self._live if self._live and self._live.overflow else None)

    def _look(self, wait: bool = False) -> None:
        for (what, calls), value in self._readings.arrived(wait) if self._open is None else ():
            is_sound = value >= 1 if what == _SCALE else value < math.inf if what == _OUTPUT else math.isfinite(value)
            if calls and not is_sound:
                return self._explain(what, calls)
            if calls and what == _LOSS:
                of_step = [call for call in (*self._sound_calls, *calls) if call.step == calls[-1].step]
                self._sound_calls = of_step[-_MOST_CALLS_A_STEP:]

    def _explain(self, what: str, calls: list[Call]) -> None:
        was_busy, self._job.busy = self._job.busy, True
        try:
            for call in calls if what != _SCALE else ():
                if recording := _repeated(call, self._weights()[1]):
                    return self._report(what, call, recording)
            if not are_weights_finite(self._job) and (found := self._in_backward_pass()):
                return self._report(_GRADIENTS, *found)
        finally:
            self._job.busy = was_busy
        self._open = what, calls[-1]
        if compat.has_compiled() or not are_weights_finite(self._job):
            self._report(what, calls[-1], None)

    def _has_spoilt_gradients(self) -> bool:
        """Under a GradScaler they are now and then meant to be."""
        is_last_loss_read = self._sound_calls and self._sound_until >= self._step - 1
        if self._job.precision.scaling.scalers or not is_last_loss_read:
            return False
        weights = (weight for module in self._job.registry.modules() for weight in module.parameters())
        return bool(not_finite([weight.grad for weight in weights]))

    def _in_backward_pass(self) -> tuple[Call, Recording] | None:
        """Of the last step whose loss was finite. Its update may be what spoilt the weights."""
        weights = self._weights()[1]
        found = ((call, _repeated(call, weights, backward=True)) for call in self._sound_calls)
        return next(((call, recording) for call, recording in found if recording), None)

    def _follow_live(self, call: Call) -> None:
        """The fault is in the loss or the backward pass, which only the job itself can run. Its next steps are read."""
        if self._open is None:
            return
        what, first = self._open
        if self._live is None:
            self._live, self._live_call = Recording(module_paths(self._job), whole=False), call
            self._reading.enter_context(self._live)
        elif self._live.overflow or self._step > first.step + _STEPS_TO_LOOK + 2:
            recording = self._end_live()
            self._report(what, *((self._live_call, recording) if recording.overflow else (first, None)))
        else:
            self._live_call = call

    def _end_live(self) -> Recording:
        recording, self._live = self._live, None
        assert recording is not None
        self._reading.close()
        return recording

    def _weights(self) -> tuple[int | None, dict[int, torch.Tensor]]:
        """Those to use in place of the job's own, where these are already spoilt."""
        if self._job.device == "cuda":
            torch.cuda.synchronize(self._job.device_index)
        return (None if are_weights_finite(self._job) else self._snapshots.latest_sound()) or (None, {})

    def _report(self, what: str, call: Call, recording: Recording | None) -> None:
        step, weights = self._weights()
        incident.save(self._folder, what, call, recording, weights, step)
        self.is_on, self._calls, self._sound_calls = False, [], []
        self._snapshots, self._readings = Snapshots(), Readings()


def _repeated(call: Call, weights: dict[int, torch.Tensor], backward: bool = False) -> Recording | None:
    try:
        return incident.repeat(call, weights, backward)
    except Exception:  # a model that cannot be copied, or no memory to spare
        return None
