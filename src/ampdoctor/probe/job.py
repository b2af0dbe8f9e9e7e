"""Runs the script's model calls, backward passes and updates under one setting: a precision and some remedies."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import current_thread, get_ident, main_thread
from typing import Any

import torch
from torch.utils.data import get_worker_info

from . import private
from .autocasting import own_autocast
from .channel import is_distributed
from .models import Model, Registry
from .operators import Operators, Replacement
from .outputs import grad_by_origins
from .patching import Function, Patches
from .policy import Policy, policy_for
from .precision import Precision
from .remedy import Remedy, create
from .status import headline_of
from .tensors import tensors_in
from .tracing.tracer import Tracer

Setting = dict[str, Any]
AS_WRITTEN: Setting = {"precision": "as-written", "remedies": []}


def setting_key(setting: Setting) -> str:
    return json.dumps(setting, sort_keys=True)


class Listener:
    """What a job tells whoever is measuring it."""

    tap: object = None  # while there is none, `around_model` has nothing to do

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None: ...

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        return call

    def after_model(self, model: Model, style: tuple[Any, ...]) -> None: ...

    def stepped_aside(self, name: str, reason: str) -> None:
        """`name` is a remedy's, or the precision's."""

    def model_failed(self, error: Exception) -> None: ...

    def after_backward(self, losses: Any) -> None: ...

    def after_grad(self, losses: Any) -> None: ...

    def after_update(self, optimizer: Any) -> None: ...

    def around_loader(self, fetch: Function, iterator: Any) -> Any:
        return fetch(iterator)


class _Prepared:
    """A setting's remedies are kept between blocks, with whatever they have captured or compiled."""

    def __init__(self, remedies: list[Remedy[Any]]) -> None:
        self.remedies = remedies
        self.operators: Operators | None = None
        self.precision_problem: str | None = None
        self.runners: dict[Any, Any] = {}  # the tracer's, for each traced graph


class Job:
    def __init__(self, listener: Listener, measuring: bool) -> None:
        self.listener, self.measuring = listener, measuring
        self.patches = Patches()
        self.registry = Registry()
        self.precision = Precision(self.patches, self.registry, lambda: self.busy, self.give_up_precision)
        self.tracer = Tracer(self)
        self.setting, self.prepared = AS_WRITTEN, _Prepared([])
        self.remedies: list[Remedy[Any]] = []  # those that have not stepped aside
        self.operators = Operators()
        self._lasting: list[Replacement] = []
        self._lasting_operators = Operators()
        self.device = "cpu"
        self.device_index: int | None = None  # a script may use cuda:1 without making it the current device
        self.busy = False  # inside a call that is already being handled
        self.trains = False
        self.backward_passes = 0
        self.differentiates_inputs = False  # the latest model call had an argument that is a leaf and needs a gradient
        self.any_module = False  # whether modules without weights count as models
        self.nested: Function | None = None  # sees the calls of submodules, when set
        self._known: dict[str, _Prepared] = {setting_key(AS_WRITTEN): self.prepared}
        self._undo: dict[Remedy[Any], Patches] = {}
        self._recomputes_with = Operators()
        self._thread: int | None = None
        self._updates = 0
        self._is_paused = False

    @property
    def in_recipe(self) -> bool:
        return bool(self.setting.get("in_recipe"))

    @property
    def problem(self) -> str | None:
        """Why some part of the setting is not in force."""
        reasons = [self.prepared.precision_problem, *(remedy.problem for remedy in self.prepared.remedies)]
        return next(filter(None, reasons), None)

    def switch(self, setting: Setting) -> None:
        if setting == self.setting:
            return
        for remedy in reversed(self.remedies):
            self._undo.pop(remedy).close()
        key = setting_key(setting)
        self.setting = setting
        if key not in self._known:
            self._known[key] = _Prepared(create(setting["remedies"], self))
        self.prepared = self._known[key]
        self.precision.switch(self._policy(), self.device)
        self.remedies = [remedy for remedy in self.prepared.remedies if remedy.problem is None]
        self._undo = {remedy: Patches() for remedy in self.remedies}
        for remedy in self.remedies:
            remedy.activate(self._undo[remedy])
        self._gather_operators()

    def replace_for_good(self, replacements: list[Replacement]) -> None:
        """Under every setting that is switched to afterwards."""
        self._lasting = replacements
        self.operators = self._lasting_operators = Operators(replacements)

    def _gather_operators(self) -> None:
        """The same functions serve each time, or a model that the script has compiled would be compiled again."""
        if self.prepared.operators is None:
            replacements = [each for remedy in self.remedies for each in remedy.replacements()]
            self.prepared.operators = Operators([*replacements, *self._lasting])
        self.operators = self.prepared.operators

    def drop(self, remedy: Remedy[Any]) -> None:
        if remedy in self._undo:
            self.remedies = [other for other in self.remedies if other is not remedy]
            self._undo.pop(remedy).close()
            self.prepared.operators = None
            self._gather_operators()
            self.prepared.runners.clear()
        self.listener.stepped_aside(remedy.name, remedy.problem or "")

    def give_up_precision(self, reason: str) -> None:
        if self.precision.policy.compute is not None:
            self.prepared.precision_problem = reason
            self.prepared.runners.clear()
            self.precision.switch(Policy(), self.device)
            self.listener.stepped_aside(self.setting["precision"], reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For an export, which must hold the user's model and nothing of ours."""
        if self._is_paused or self.busy or self.is_elsewhere():
            yield
            return
        self._is_paused = True
        self.precision.switch(Policy(), self.device)
        try:
            yield
        finally:
            self._is_paused = False
            self.precision.switch(self._policy(), self.device)

    def forget_other_settings(self, kept: list[Setting]) -> None:
        keys = {setting_key(setting) for setting in (*kept, self.setting)}
        self._known = {key: prepared for key, prepared in self._known.items() if key in keys}

    def is_elsewhere(self) -> bool:
        """True in loader workers, and in threads other than the one that runs the model."""
        is_other_thread = self._thread not in (None, get_ident())
        if is_other_thread and (self.measuring or self.busy or current_thread() is not main_thread()):
            return True
        return get_worker_info() is not None

    def call_model(self, module: torch.nn.Module, call: Function, args: Any, kwargs: Any, whole: bool = True) -> Any:
        """`whole` is False for a method such as `generate`, which remedies must not replace."""
        if self._is_paused or self.is_elsewhere():
            return call(*args, **kwargs)
        if private.is_exporting():
            with self.paused():
                return call(*args, **kwargs)
        model = self.registry.model(module)
        if not (model.has_weights or self.any_module):
            return call(*args, **kwargs)
        self._thread = get_ident()
        self.busy = True
        try:
            sample = model.weight if model.weight is not None else next(iter(tensors_in((args, kwargs))), None)
            if sample is not None and (self.device == "cpu" or not self.measuring) and not sample.is_meta:
                self.device, self.device_index = sample.device.type, sample.device.index
            self.listener.before_model(model, module, (args, kwargs))
            precision = self.precision
            precision.autocasting.last_entered = None
            precision.note_call(self.device)
            dtype = precision.recasting.scripts_dtype(module, sample.dtype) if sample is not None else torch.float32
            requested = precision.autocasting.requested(self.device)
            is_plain_call = not (self.remedies or self.operators or self.listener.tap)
            if is_plain_call and precision.is_the_scripts_own(dtype, requested):
                precision.hold_flags(self.device)
                output = call(*args, **kwargs)
            else:
                run = partial(self._run if self.measuring else self._run_or_step_aside, model, module, call, whole)
                output = self.listener.around_model(model, module, run)(*args, **kwargs)
            inner = None if requested else precision.autocasting.last_entered
            self.listener.after_model(model, (dtype, requested, inner, precision.tf32.scripts))
            return output
        except Exception as error:
            self.listener.model_failed(error)
            raise
        finally:
            self.busy = False

    def _run_or_step_aside(
        self, model: Model, module: torch.nn.Module, call: Function, whole: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A call that fails under the recipe, and works as written, ends the recipe and not the job."""
        try:
            return self._run(model, module, call, whole, *args, **kwargs)
        except Exception as error:
            # One rank alone must not repeat a collective.
            if is_distributed() or not (self.remedies or self.precision.policy.compute):
                raise
            reason = f"a model call failed under the recipe ({headline_of(error)})"
        self.prepared.runners.clear()
        self.precision.switch(Policy(), self.device)
        try:
            output = call(*args, **kwargs)
        finally:
            self.precision.switch(self._policy(), self.device)
        self._recomputes_with, self.precision.lent = Operators(), None
        self.give_up_precision(reason)
        for remedy in self.remedies:
            remedy.step_aside(reason)
        return output

    def _run(
        self, model: Model, module: torch.nn.Module, call: Function, whole: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.remedies:
            given = (*args, *kwargs.values())
            self.differentiates_inputs = any(type(x) is torch.Tensor and x.requires_grad and x.is_leaf for x in given)
            for remedy in self.remedies:
                if remedy.problem is None:
                    remedy.before_call(module, self._undo[remedy])
        if self.remedies or self.operators:
            call = partial(self._call_with_operators, model, module, call, whole)
            for remedy in self.remedies if whole else ():
                call = remedy.wrap(module, call)
        elif torch.is_grad_enabled():
            self._recomputes_with = self.operators
        weight = model.weight
        device = self.device if weight is None or weight.is_meta else "cuda" if weight.is_cuda else weight.device.type
        return self.precision.run(model, module, device, self.trains, call, args, kwargs)

    def _call_with_operators(
        self, model: Model, module: torch.nn.Module, call: Function, whole: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        traced = self.tracer.traced(model, module) if whole else None
        # Dynamo must see torch's own operators. They are replaced in the graphs that it finds.
        operators = self._lasting_operators if traced else self.operators
        if torch.is_grad_enabled():
            self._recomputes_with = operators
        with operators:
            return self.finished((traced or call)(*args, **kwargs))

    def finished(self, output: Any) -> Any:
        for remedy in self.remedies:
            output = remedy.finish(output)
        return output

    def backward(self, backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.busy or self._is_paused or self.is_elsewhere():
            return backward(tensors, *args, **kwargs)
        self.trains = True
        with self._backward_scope():
            self.precision.scaling.backward(backward, tensors, *args, **kwargs)
            self.listener.after_backward(tensors)

    def grad(self, grad: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.busy or self._is_paused or self.is_elsewhere() or private.is_exporting():
            return grad(outputs, inputs, *args, **kwargs)
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        with self._backward_scope():
            found = self.precision.scaling.grad(partial(grad_by_origins, grad), outputs, inputs, *args, **kwargs)
            self.listener.after_grad(outputs)
        return found

    def _backward_scope(self) -> Patches:
        scope = Patches()
        scope.callback(setattr, self, "busy", False)
        self.busy = True
        self.backward_passes += 1
        if self._recomputes_with:
            scope.enter_context(self._recomputes_with)
        if self.precision.lent is not None:
            self.precision.lent.lend(scope, in_backward=True)
        for remedy in self.remedies:
            remedy.enter_backward(scope)
        if self.precision.autocasting.held_for:
            scope.enter_context(own_autocast(self.device, None))
        return scope

    def update(self, step: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._updates += 1
        if self.busy or self.is_elsewhere():
            return step(optimizer, *args, **kwargs)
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
            instead = self._enter_update(optimizer, scope, by_scaler=False) if self.remedies else None
            result = instead() if instead else step(optimizer, *args, **kwargs)
            self._updated(optimizer)
            return result if closure is None else loss

    def scaler_update(self, step: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """GradScaler.step marks an update even when it skips the optimizer."""
        if self.busy or not scaler.is_enabled() or self.is_elsewhere():
            return step(scaler, optimizer, *args, **kwargs)
        with self._update_scope() as scope:
            self._enter_update(optimizer, scope, by_scaler=True)
            before = self._updates
            result = step(scaler, optimizer, *args, **kwargs)
            self.precision.scaling.skipped += self._updates == before
            self._updated(optimizer)
            return result

    def _update_scope(self) -> Patches:
        scope = Patches()
        scope.callback(setattr, self, "busy", False)
        self.busy = True
        return scope

    def _enter_update(self, optimizer: Any, scope: Patches, by_scaler: bool) -> Function | None:
        offers = [remedy.enter_update(optimizer, scope, by_scaler) for remedy in self.remedies]
        return next(filter(None, offers), None)

    def _updated(self, optimizer: Any) -> None:
        if self.precision.autocasting.held_for:
            torch.clear_autocast_cache()
        self.listener.after_update(optimizer)

    def next_batch(self, fetch: Function, iterator: Any) -> Any:
        if self.busy or self.is_elsewhere():
            return fetch(iterator)
        # Modules that transform samples are no part of the model. Another thread's loader must not hide ours.
        self.busy = current_thread() is main_thread()
        try:
            for remedy in self.remedies:
                fetch = remedy.wrap_loader(fetch)
            return self.listener.around_loader(fetch, iterator)
        finally:
            self.busy = False

    def _policy(self) -> Policy:
        return Policy() if self.prepared.precision_problem else policy_for(self.setting["precision"], self.in_recipe)


def _calls_closure_first(optimizer: Any) -> bool:
    """torch's own optimizers call it once, before anything but their hooks."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.LBFGS)
    return is_torchs and not private.has_step_hooks(optimizer)
