"""Runs the script's model calls, backward passes and updates under one setting: a precision and some remedies."""

from __future__ import annotations

import json
from functools import partial
from threading import current_thread, get_ident, main_thread
from typing import Any

import torch
from torch.utils.data import get_worker_info

from . import private, tf32
from .autocasting import Autocasting
from .models import Model, Registry
from .patching import Function, Patches
from .recasting import Recasting
from .remedies import Remedy, create
from .scaling import Scaling
from .tensors import DTYPES, HALF, map_tensors, tensors_in, widen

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

    def remedy_paused(self, reason: str) -> None: ...

    def model_failed(self, error: Exception) -> None: ...

    def after_backward(self, losses: Any) -> None: ...

    def after_update(self, optimizer: Any) -> None: ...

    def around_loader(self, fetch: Function, iterator: Any) -> Any:
        return fetch(iterator)


class Job:
    def __init__(self, listener: Listener, measuring: bool) -> None:
        self.listener, self.measuring = listener, measuring
        self.patches = Patches()
        self.registry = Registry()
        self.autocasting = Autocasting(self.patches)
        self.recasting = Recasting(self.registry.optimizers, lambda: self.busy)
        self.scaling = Scaling(self.patches)
        self.scaling.optimizers = self.registry.optimizers
        self.tf32 = tf32.Switch()
        self.setting = AS_WRITTEN
        self.precision = "as-written"
        self.remedies: list[Remedy] = []
        self.device = "cpu"
        self.busy = False  # inside a call that is already being handled
        self.trains = False
        self.any_module = False  # whether modules without weights count as models
        self.nested: Function | None = None  # sees the calls of submodules, when set
        self._known_remedies: dict[str, list[Remedy]] = {}
        self._undo = Patches()
        self._thread: int | None = None
        self._in_fp32_weights = True
        self._updates = 0

    def switch(self, setting: Setting) -> None:
        if setting == self.setting:
            return
        self._undo.close()
        self.recasting.undo()
        self.setting, self.precision = setting, setting["precision"]
        self.autocasting.switch(self.precision)
        self.scaling.switch(self.precision)
        if self.device == "cuda":
            self.tf32.hold(self.precision)
        # Remedies are kept between blocks, with whatever they have captured or compiled.
        key = setting_key(setting)
        if key not in self._known_remedies:
            self._known_remedies[key] = create(setting["remedies"], self)
        self.remedies = self._known_remedies[key]
        for remedy in self.remedies:
            remedy.activate(self._undo)

    def forget_other_settings(self, kept: list[Setting]) -> None:
        keys = {setting_key(setting) for setting in (*kept, self.setting)}
        self._known_remedies = {key: remedies for key, remedies in self._known_remedies.items() if key in keys}

    def is_elsewhere(self) -> bool:
        """True in loader workers, and in threads other than the one that runs the model."""
        if self.measuring and self._thread is not None and self._thread != get_ident():
            return True
        return get_worker_info() is not None

    def call_model(self, module: torch.nn.Module, call: Function, args: Any, kwargs: Any, whole: bool = True) -> Any:
        """`whole` is False for a method such as `generate`, which remedies must not replace."""
        model = self.registry.model(module)
        if not (model.has_weights or self.any_module) or self.is_elsewhere():
            return call(*args, **kwargs)
        self._thread = get_ident()
        self.busy = True
        try:
            sample = model.weight if model.weight is not None else next(iter(tensors_in((args, kwargs))), None)
            if sample is not None and (self.device == "cpu" or not self.measuring) and not sample.is_meta:
                self.device = sample.device.type
            self.listener.before_model(model, module, (args, kwargs))
            self.autocasting.last_entered = None
            dtype = self.recasting.scripts_dtype(module, sample.dtype) if sample is not None else torch.float32
            requested = self.autocasting.requested(self.device)
            if self._is_untouched(dtype, requested):
                if self.device == "cuda":
                    self.tf32.hold(self.precision)
                output = call(*args, **kwargs)
            else:
                output = self.listener.around_model(model, module, partial(self.run, module, call, whole))(
                    *args, **kwargs
                )
            inner = None if requested else self.autocasting.last_entered
            self.listener.after_model(model, (dtype, requested, inner, self.tf32.scripts))
            return output
        except Exception as error:
            self.listener.model_failed(error)
            raise
        finally:
            self.busy = False

    def _is_untouched(self, weights: torch.dtype, requested: torch.dtype | None) -> bool:
        """Whether the script's own autocast is this variant already. A timed step then pays next to nothing."""
        if self.remedies or self.listener.tap or self.recasting.is_involved or weights is not torch.float32:
            return False
        self._in_fp32_weights = True
        return requested is not None and requested is DTYPES.get(self.precision) and len(self.autocasting.asked) == 1

    def run(self, module: torch.nn.Module, call: Function, whole: bool, /, *args: Any, **kwargs: Any) -> Any:
        """One top-level call under the current setting."""
        for remedy in self.remedies:
            remedy.before_call(module, self._undo)
            if whole:
                call = remedy.wrap(module, call)
        weight = self.registry.model(module).weight
        device = self.device if weight is None or weight.is_meta else "cuda" if weight.is_cuda else weight.device.type
        if device == "cuda":
            self.tf32.hold(self.precision)
        args, kwargs = self.recasting.as_the_script_made((args, kwargs))
        if self.precision == "as-written":
            return call(*args, **kwargs)
        return self._run_in_precision(module, weight, device, call, args, kwargs)

    def _run_in_precision(
        self, module: torch.nn.Module, weight: torch.Tensor | None, device: str, call: Function, args: Any, kwargs: Any
    ) -> Any:
        wanted = DTYPES.get(self.precision, torch.float32)
        stored = torch.float32 if weight is None else self.recasting.scripts_dtype(module, weight.dtype)
        if self.remedies and any(remedy.stores_weights(module) for remedy in self.remedies):
            stored = torch.float32
        target = wanted if stored in HALF else torch.float32
        self._in_fp32_weights = target is torch.float32
        if stored != target and stored in (*HALF, torch.float64):
            call = self.recasting.call(module, stored, target, self.trains, call)
        if stored in HALF:
            return call(*args, **kwargs)
        if wanted not in HALF and self.autocasting.asked:
            # Autocast let the script feed half tensors to fp32 weights.
            args, kwargs = map_tensors(widen, (args, kwargs))
        for _, asked in self.autocasting.asked:
            if asked is not wanted:
                self.recasting.redirect_casts(asked, wanted)
        if wanted not in HALF or private.autocast_dtype(device) is wanted:
            return call(*args, **kwargs)
        with self.autocasting.imposed(device, wanted):
            # The code around the model was written for fp32.
            return map_tensors(widen, call(*args, **kwargs))

    def backward(self, backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.busy or self.is_elsewhere():
            return backward(tensors, *args, **kwargs)
        self.busy = self.trains = True
        try:
            scaled = tensors
            if self.precision == "fp16" and self._in_fp32_weights and self.registry.optimizers():
                scaled = self.scaling.scale_loss(tensors, self.device)
            if self.autocasting.held_for:
                with self.autocasting.imposed(self.device, None):
                    backward(scaled, *args, **kwargs)
            else:
                backward(scaled, *args, **kwargs)
            self.listener.after_backward(tensors)
        finally:
            self.busy = False

    def update(self, step: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._updates += 1
        if self.busy or self.is_elsewhere():
            return step(optimizer, *args, **kwargs)
        closure = kwargs.get("closure") or (args[0] if args and callable(args[0]) else None)
        loss = None
        if closure is not None:
            if isinstance(optimizer, torch.optim.LBFGS) or not type(optimizer).__module__.startswith("torch.optim"):
                return self._update_with_closure(step, optimizer, args, kwargs)
            # torch's optimizers call it once, first. Doing that here keeps forward and backward out of the update.
            with torch.enable_grad():
                loss = closure()
            args, kwargs = (), {}
        self.busy = True
        try:
            for remedy in self.remedies:
                remedy.before_update(optimizer, self._undo)
            if self.scaling.owns_update:
                result = self._counting_skips(self.scaling.step, optimizer)
            elif self.remedies and any(remedy.update(optimizer) for remedy in self.remedies):
                result = None
            else:
                result = step(optimizer, *args, **kwargs)
            self._updated(optimizer)
            return result if closure is None else loss
        finally:
            self.busy = False

    def scaler_update(self, step: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """GradScaler.step marks an update even when it skips the optimizer."""
        if self.busy or not scaler.is_enabled() or self.is_elsewhere():
            return step(scaler, optimizer, *args, **kwargs)
        self.busy = True
        try:
            for remedy in self.remedies:
                remedy.before_update(optimizer, self._undo)
            result = self._counting_skips(step, scaler, optimizer, *args, **kwargs)
            self._updated(optimizer)
            return result
        finally:
            self.busy = False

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

    def _update_with_closure(self, step: Function, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """An optimizer that may call its closure many times, which rules out adding loss scaling."""
        with Patches() as patches:
            patches.set(self.scaling, "scale_loss", lambda losses, _: losses)
            result = step(optimizer, *args, **kwargs)
        self._updated(optimizer)
        return result

    def _counting_skips(self, step: Function, *args: Any, **kwargs: Any) -> Any:
        before = self._updates
        result = step(*args, **kwargs)
        self.scaling.skipped += self._updates == before
        return result

    def _updated(self, optimizer: Any) -> None:
        if self.autocasting.held_for:
            torch.clear_autocast_cache()
        self.listener.after_update(optimizer)
