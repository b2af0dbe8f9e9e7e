from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch.models import named_modules
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import HALF, map_tensors, tensors_in, widen
from .spec import Options


class Implementation(Remedy[Options]):
    def set_up(self) -> None:
        self._forwards: dict[type, Function] = {}
        self._chosen: ByIdentity[bool] = ByIdentity()

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        known = self.job.registry.model(model)
        for path, part in named_modules(model):
            names = [path, *(f"{prefix}.{path}".rstrip(".") for prefix in (known.path, known.name))]
            if not any(name in self.options.modules for name in names):
                continue
            if any(weight.dtype in HALF for weight in part.parameters()):
                self.pass_over(f"the weights of {path or known.name} are in half precision")
            else:
                self._chosen[part] = True
                self._forwards.setdefault(type(part), self._in_fp32(type(part).forward))

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        return partial(self._call, call)

    def enter_backward(self, scope: Patches) -> None:
        # On the class and only for now, so that no pickle or export holds anything of ours.
        for kind, forward in self._forwards.items():
            scope.set(kind, "forward", forward)

    def _call(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        with Patches() as scope:
            self.enter_backward(scope)
            return call(*args, **kwargs)

    def _in_fp32(self, forward: Function) -> Function:
        chosen, job = self._chosen, self.job

        def in_fp32(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module not in chosen:
                return forward(module, *args, **kwargs)
            given = tensors_in((args, kwargs))
            args, kwargs = map_tensors(widen, (args, kwargs))
            with torch.autocast(job.device, enabled=False):
                output = forward(module, *args, **kwargs)
            if getattr(module, "inplace", False) and given and given[0].dtype in HALF:
                return given[0].copy_(output)
            return output

        return in_fp32
