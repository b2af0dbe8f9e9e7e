"""Runs the script's model calls, backward passes and updates under one setting: a precision and some remedies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from threading import current_thread, main_thread
from typing import Any

import torch

from ..core.loop import CallPrecision
from ..core.patching import Function, Patches
from ..core.policy import Policy, policy_for
from ..core.status import headline_of
from ..wire import Setting
from . import compat
from .active import ActiveRemedies
from .autocasting import own_autocast
from .generation import runs_library_code_alone, token_by_token
from .job import Job
from .models import Model
from .operators import Operators
from .outputs import grad_by_origins
from .ranks import is_distributed
from .tensors import DTYPE_NAMES, tensors_in
from .threads import StepThread
from .tracer import Tracer

_NAME: Callable[[Any], str | None] = DTYPE_NAMES.get


class Listener:
    """What a runner tells whoever is measuring the job."""

    def looks_inside(self) -> bool:
        """While it does not, `around_model` has nothing to do."""
        return False

    def is_outside_step(self) -> bool | None:
        """None if it does not know the step."""
        return None

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None: ...

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        return call

    def called_elsewhere(self, module: torch.nn.Module) -> None:
        """In another thread or in a loader's worker, where the setting is not in force."""

    def trains_elsewhere(self) -> None:
        """In this thread, while the one that was taken for the step's has not trained."""

    def after_model(self, precision: CallPrecision) -> None: ...

    def stepped_aside(self, name: str, reason: str) -> None:
        """`name` is a remedy's, or the precision's."""

    def model_failed(self, error: Exception) -> None: ...

    def after_backward(self, losses: Any) -> None: ...

    def after_grad(self, losses: Any) -> None: ...

    def skips_update(self) -> bool:
        return False

    def after_update(self, optimizer: Any) -> None: ...

    def around_loader(self, fetch: Function, iterator: Any) -> Any:
        return fetch(iterator)

    def around_generate(self, generate: Function, model: Any, args: Any, kwargs: Any) -> Any:
        return generate(*args, **kwargs)


class SettingRunner:
    def __init__(self, listener: Listener, measuring: bool, thread: str | None = None) -> None:
        self.listener = listener
        self.job = Job(measuring, self.give_up_precision)
        self.active = ActiveRemedies(self.job, listener.stepped_aside)
        self.thread = StepThread(self.job, thread)
        self.setting = Setting()
        self.nested: Function | None = None  # sees the calls of submodules, when set
        self.tracer = Tracer(self.job, self.active)
        self._precision_problems: dict[str, str] = {}  # by the key of a setting
        self._recomputes_with = Operators()
        self._traced_under: set[str] = set()  # the keys of settings
        self._updates = 0
        self._is_paused = False

    @property
    def problem(self) -> str | None:
        """Why some part of the setting is not in force."""
        return self._precision_problems.get(self.setting.key) or self.active.problem

    def switch(self, setting: Setting) -> None:
        if setting != self.setting:
            self.active.deactivate()
            self._allow_traces_for(setting)
            self.setting, self.job.in_recipe = setting, setting.in_recipe
            self.job.precision.switch(self._policy(), self.job.device)
            self.active.activate(setting)
            for remedy in self.active.remedies:
                remedy.attach(self, self.active.undo[remedy])

    def _allow_traces_for(self, setting: Setting) -> None:
        """Each variant gets as many as the script has. Past Dynamo's limit, a later one would not run compiled."""
        if self.job.measuring and self.job.script_compiles and setting.key not in self._traced_under:
            self._traced_under.add(self.setting.key)
            compat.scale_trace_limit(len(self._traced_under) + 1, len(self._traced_under))
            self._traced_under.add(setting.key)

    def give_up_precision(self, reason: str) -> None:
        if self.job.precision.policy.compute is not None:
            self._precision_problems[self.setting.key] = reason
            self.job.graph_runners.clear()
            self.job.precision.switch(Policy(), self.job.device)
            self.listener.stepped_aside(self.setting.precision, reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For an export, which must hold the user's model and nothing of ours."""
        if self._is_paused or self.job.busy or self.thread.is_elsewhere():
            yield
            return
        self._is_paused = True
        self.job.precision.switch(Policy(), self.job.device)
        try:
            yield
        finally:
            self._is_paused = False
            self.job.precision.switch(self._policy(), self.job.device)

    def forget_all_but(self, kept: list[Setting]) -> None:
        self.active.forget_all_but([*kept, self.setting])

    def call_model(self, module: torch.nn.Module, call: Function, args: Any, kwargs: Any, whole: bool = True) -> Any:
        """`whole` is False for a method such as `generate`, which remedies must not replace."""
        if self._is_paused:
            return call(*args, **kwargs)
        if self.thread.is_elsewhere():
            self.listener.called_elsewhere(module)
            return call(*args, **kwargs)
        if compat.is_exporting():
            with nullcontext() if self._switches_transform() else self.paused():
                return call(*args, **kwargs)
        model = self.job.registry.model(module)
        if not (model.has_weights or self.job.any_module):
            return call(*args, **kwargs)
        self.thread.claim()
        self.job.busy = True
        try:
            sample = model.weight if model.weight is not None else next(iter(tensors_in((args, kwargs))), None)
            if sample is not None and (self.job.device == "cpu" or not self.job.measuring) and not sample.is_meta:
                self.job.device, self.job.device_index = sample.device.type, sample.device.index
            self.listener.before_model(model, module, (args, kwargs))
            precision = self.job.precision
            precision.autocasting.last_entered = precision.autocasting.last_traced = None
            dtype = precision.recasting.scripts_dtype(module, sample.dtype) if sample is not None else torch.float32
            requested = precision.autocasting.requested(self.job.device)
            precision.note_call(self.job.device, model, requested)
            is_plain_call = not (self.active.remedies or self.active.operators or self.listener.looks_inside())
            passes = 0 if torch.is_grad_enabled() else self.job.backward_passes
            self.job.is_occasional_call = bool(passes) and model.is_occasional(passes)
            precision.adds_autocast = not self.job.is_occasional_call or self.listener.is_outside_step() is False
            is_spared = not precision.adds_autocast and self.active.spares_other_calls and precision.only_adds(dtype)
            if is_spared or (is_plain_call and precision.is_the_scripts_own(dtype, requested)):
                precision.hold_flags(self.job.device)
                output = call(*args, **kwargs)
            else:
                run = partial(self._run if self.job.measuring else self._run_or_step_aside, model, module, call, whole)
                output = self.listener.around_model(model, module, run)(*args, **kwargs)
            model.returns_fp32 = type(output) is torch.Tensor and output.dtype is torch.float32
            if self.job.script_compiles:
                model.compiled_region = precision.autocasting.last_traced or model.compiled_region
            inner = None if requested else precision.autocasting.last_entered or model.compiled_region
            self.listener.after_model(
                CallPrecision(_NAME(dtype), _NAME(requested), _NAME(inner), precision.tf32.scripts)
            )
            return output
        except Exception as error:
            self.listener.model_failed(error)
            raise
        finally:
            self.job.busy = False

    def begin_call(self, module: torch.nn.Module, inputs: Any) -> None:
        """For a call that a remedy makes inside a graph of its own, where no hook sees it."""
        self.listener.before_model(self.job.registry.model(module), module, (inputs, {}))
        self.job.is_occasional_call = False
        self.job.precision.hold_flags(self.job.device)
        self._prepare_remedies(module)

    def _prepare_remedies(self, module: torch.nn.Module) -> None:
        for remedy in self.active.remedies:
            if remedy.problem is None:
                remedy.before_call(module, self.active.undo[remedy])

    def _switches_transform(self) -> bool:
        """Under `torch.func` a variant can still bend the script's own autocast, though it adds nothing."""
        return compat.is_transformed() and not (self.job.in_recipe or self.job.precision.recasting.has_recast)

    def _run_or_step_aside(
        self, model: Model, module: torch.nn.Module, call: Function, whole: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A call that fails under the recipe, and works as written, ends the recipe and not the job."""
        try:
            return self._run(model, module, call, whole, *args, **kwargs)
        except Exception as error:
            # One rank alone must not repeat a collective.
            if is_distributed() or not (self.active.remedies or self.job.precision.policy.compute):
                raise
            reason = f"a model call failed under the recipe ({headline_of(error)})"
        self.job.graph_runners.clear()
        self.job.precision.switch(Policy(), self.job.device)
        try:
            output = call(*args, **kwargs)
        finally:
            self.job.precision.switch(self._policy(), self.job.device)
        self._recomputes_with, self.job.precision.lent = Operators(), None
        self.give_up_precision(reason)
        for remedy in self.active.remedies:
            remedy.step_aside(reason)
        return output

    def _run(
        self, model: Model, module: torch.nn.Module, call: Function, whole: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.active.remedies:
            given = (*args, *kwargs.values())
            self.job.differentiates_inputs = any(
                type(x) is torch.Tensor and x.requires_grad and x.is_leaf for x in given
            )
            self._prepare_remedies(module)
        if self.active.remedies or self.active.operators:
            fixed = None if whole else self.active.fixed_decoding(module, args, kwargs)
            with_operators = partial(self._call_with_operators, model, module)
            if fixed is None:
                call = partial(with_operators, call, whole)
            else:
                call, kwargs = partial(token_by_token, self, module, with_operators, call), fixed
                if runs_library_code_alone(module, kwargs):
                    call = partial(self.tracer.undisturbed, call)
            for remedy in self.active.remedies if whole else ():
                call = remedy.wrap(module, call)
        elif torch.is_grad_enabled():
            self._recomputes_with = self.active.operators
        weight = model.weight
        device = (
            self.job.device if weight is None or weight.is_meta else "cuda" if weight.is_cuda else weight.device.type
        )
        return self.job.precision.run(model, module, device, self.job.trains, call, args, kwargs)

    def _call_with_operators(
        self, model: Model, module: torch.nn.Module, call: Function, whole: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        traced = self.tracer.traced(model, module) if whole else None
        # Dynamo must see torch's own operators. They are replaced in the graphs that it finds.
        operators = self.active.lasting_operators if traced else self.active.operators
        if torch.is_grad_enabled():
            self._recomputes_with = operators
        with operators:
            return self.active.finished((traced or call)(*args, **kwargs))

    def backward(self, backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.thread.has_a_better_claim():
            self.listener.trains_elsewhere()
        if self._is_paused or self.thread.is_elsewhere():
            return backward(tensors, *args, **kwargs)
        if self.job.busy:
            if not self.job.trains:
                self.job.trains_in_call = True
                self.job.precision.scaling.note_unscaled_pass()
            with self._outside_added_autocast():
                return backward(tensors, *args, **kwargs)
        self.job.trains = True
        with self._backward_scope():
            self.job.precision.scaling.backward(backward, tensors, *args, **kwargs)
            self.listener.after_backward(tensors)

    def backward_by(self, backward: Callable[[], None], loss: torch.Tensor) -> None:
        """For the backward pass of such a graph."""
        self.job.busy = True
        self.job.backward_passes += 1
        try:
            backward()
            self.listener.after_backward(loss)
        finally:
            self.job.busy = False

    def grad(self, grad: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.job.busy or self._is_paused or self.thread.is_elsewhere() or compat.is_exporting():
            return grad(outputs, inputs, *args, **kwargs)
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        with self._backward_scope():
            found = self.job.precision.scaling.grad(partial(grad_by_origins, grad), outputs, inputs, *args, **kwargs)
            self.listener.after_grad(outputs)
        return found

    def _outside_added_autocast(self) -> Patches:
        """For a backward pass or an update inside the model's call. Casts from before an update must not be reused."""
        scope = Patches()
        if self.job.trains_in_call and self.job.precision.autocasting.is_added:
            scope.callback(torch.clear_autocast_cache)
            scope.enter_context(own_autocast(self.job.device, None))
        return scope

    def _backward_scope(self) -> Patches:
        scope = Patches()
        scope.callback(setattr, self.job, "busy", False)
        self.job.busy = True
        self.job.backward_passes += 1
        if self._recomputes_with:
            scope.enter_context(self._recomputes_with)
        if self.job.precision.lent is not None:
            self.job.precision.lent.lend(scope, in_backward=True)
        for remedy in self.active.remedies:
            remedy.enter_backward(scope)
        if self.job.precision.autocasting.held_for:
            scope.enter_context(own_autocast(self.job.device, None))
        return scope

    def update(self, step: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._updates += 1
        if self.thread.is_elsewhere():
            return step(optimizer, *args, **kwargs)
        if self.job.busy:
            with self._outside_added_autocast():
                return step(optimizer, *args, **kwargs)
        if self.job.replays_updates and not (args or kwargs or self.listener.skips_update()):
            for remedy in self.active.remedies:
                if remedy.replay_update(optimizer):
                    return self._updated(optimizer)
        given = [value for value in (*args, *kwargs.values()) if value is not None]
        closure = given[0] if len(given) == 1 and callable(given[0]) else None
        if any(map(callable, given)) and not (closure and _calls_closure_first(optimizer)):
            result = step(optimizer, *args, **kwargs)
            self._updated(optimizer)
            return result
        loss = None
        if closure is not None:
            # Calling it here keeps forward and backward out of the update.
            with torch.enable_grad():
                loss = closure()
            args, kwargs = (), {}
        with self._update_scope() as scope:
            instead = self._enter_update(optimizer, scope, by_scaler=False) if self.active.remedies else None
            instead = (lambda: None) if self.listener.skips_update() else instead
            result = instead() if instead else step(optimizer, *args, **kwargs)
            self._updated(optimizer)
            return result if closure is None else loss

    def scaler_update(self, step: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """GradScaler.step marks an update even when it skips the optimizer."""
        if self.job.busy or not scaler.is_enabled() or self.thread.is_elsewhere():
            return step(scaler, optimizer, *args, **kwargs)
        with self._update_scope() as scope:
            self._enter_update(optimizer, scope, by_scaler=True)
            before = self._updates
            result = step(scaler, optimizer, *args, **kwargs)
            self.job.precision.scaling.skipped += self._updates == before
            self._updated(optimizer)
            return result

    def _update_scope(self) -> Patches:
        scope = Patches()
        scope.callback(setattr, self.job, "busy", False)
        scope.callback(setattr, self.job, "updating", self.job.updating)
        self.job.busy = self.job.updating = True
        return scope

    def _enter_update(self, optimizer: Any, scope: Patches, by_scaler: bool) -> Function | None:
        offers = [remedy.enter_update(optimizer, scope, by_scaler) for remedy in self.active.remedies]
        return next(filter(None, offers), None)

    def _updated(self, optimizer: Any) -> None:
        if self.job.precision.autocasting.held_for:
            torch.clear_autocast_cache()
        self.listener.after_update(optimizer)

    def next_batch(self, fetch: Function, iterator: Any) -> Any:
        if self.job.busy or self.thread.is_elsewhere():
            return fetch(iterator)
        # Modules that transform samples are no part of the model. Another thread's loader must not hide ours.
        self.job.busy = current_thread() is main_thread()
        try:
            for remedy in () if self.listener.is_outside_step() else self.active.remedies:
                fetch = remedy.wrap_loader(fetch)
            return self.listener.around_loader(fetch, iterator)
        finally:
            self.job.busy = False

    def _policy(self) -> Policy:
        has_failed = self.setting.key in self._precision_problems
        return Policy() if has_failed else policy_for(self.setting.precision, self.setting.in_recipe)


def _calls_closure_first(optimizer: Any) -> bool:
    """torch's own optimizers call it once, before anything but their hooks."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.LBFGS)
    return is_torchs and not compat.has_step_hooks(optimizer)
