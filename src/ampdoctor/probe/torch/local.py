"""Drives a step function in the user's own process, and puts everything back afterwards."""

from __future__ import annotations

import contextlib
import copy
import gc
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import wire
from ..core.adapter import Surroundings
from ..core.clocks import Clocks
from ..core.frames import user_site
from ..core.patching import Function, Patches
from . import compat, tf32
from .adapter import TorchAdapter
from .models import Model
from .tensors import floats_in


def as_step(work: Function, args: Any, kwargs: Any) -> Callable[[], object]:
    def step() -> None:
        if not isinstance(work, torch.nn.Module):
            work(*args, **kwargs)
            return
        with torch.set_grad_enabled(work.training and torch.is_grad_enabled()):
            outputs = [output for output in floats_in(work(*args, **kwargs)) if output.requires_grad]
        if outputs:
            outputs[0].float().mean().backward()
            work.zero_grad()

    return step


class LocalAdapter(TorchAdapter):
    def __init__(self, step: Callable[[], object], measuring: wire.Measuring, folder: str) -> None:
        self._step, self._restore, self._saved = step, Patches(), set[int]()
        self._save_state()
        super().__init__(measuring, Surroundings(folder, Clocks()))
        self.user_timers.stop_watching()
        self.loop.manual, self.site = True, user_site()

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None:
        if id(module) not in self._saved:
            self._saved.add(id(module))
            for tensor in (*module.parameters(), *module.buffers()):
                self._save_tensor(tensor)
        super().before_model(model, module, inputs)

    def first_step(self) -> None:
        self._step()
        self.hold_autocast_without_model()

    def run(self, request: wire.Request) -> Any:
        """Gives the order's reply."""
        steps = self.carry_out(request)
        # An order that a failed step cuts short must still take its watches off.
        with contextlib.closing(steps):
            while True:
                try:
                    next(steps)
                except StopIteration as finished:
                    return finished.value
                self.next_step()
                self.job.precision.autocasting.refresh_held()
                self._step()

    def close(self) -> None:
        self.runner.switch(wire.Setting())
        self.runner.forget_all_but([])
        self.job.patches.close()
        self._restore.close()

    def _save_tensor(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._saved or torch.nn.parameter.is_lazy(tensor):
            return
        self._saved.add(id(tensor))
        value = tensor.detach().to("cpu", copy=True)
        gradient = tensor.grad if tensor.is_leaf else None
        gradient = None if gradient is None else gradient.to("cpu", copy=True)

        def put_back() -> None:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(value)
            if tensor.is_leaf:
                tensor.grad = None if gradient is None else gradient.to(tensor.device)

        self._restore.callback(put_back)

    def _save_state(self) -> None:
        restore = self._restore
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        restore.callback(tf32.write, tf32.read())
        if "numpy.random" in sys.modules:
            restore.callback(sys.modules["numpy.random"].set_state, sys.modules["numpy.random"].get_state())
        if torch.cuda.is_initialized():
            restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        # The step reaches these through its own variables, so only the collector knows them.
        stateful = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, compat.scaler_class())
        for found in [candidate for candidate in gc.get_objects() if issubclass(type(candidate), stateful)]:
            if isinstance(found, torch.optim.Optimizer) and "param_groups" not in vars(found):
                continue  # a framework's wrapper around another
            restore.callback(found.load_state_dict, copy.deepcopy(found.state_dict()))
            for group in getattr(found, "param_groups", []):
                for weight in group["params"]:
                    self._save_tensor(weight)
