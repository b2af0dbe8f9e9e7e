from __future__ import annotations

from typing import Any

import torch

from ..models import named_modules
from ..patching import Function, Patches
from ..tensors import map_tensors, widen
from . import Remedy

ABOUT = {
    "title": "modules in fp32",
    "does": "Runs the named modules with autocast off and their inputs in fp32.",
    "applies": "They overflow, or fall back to a slow kernel, under autocast.",
    "numbers": "More exact.",
    "options": {"modules": "list"},
    "half_only": True,
}


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        self._hooked: set[type] = set()
        self._chosen: set[int] = set()

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        wanted, known = self.options.get("modules", []), self.job.registry.model(model)
        for path, part in named_modules(model):
            names = [f"{prefix}.{path}".rstrip(".") for prefix in (known.path, known.name)]
            if any(name in wanted for name in (path, *names)):
                self._chosen.add(id(part))
                # On the class, so that nothing of ampdoctor's ends up in a pickled model.
                if type(part) not in self._hooked:
                    self._hooked.add(type(part))
                    undo.wrap(type(part), "forward", self._forward)

    def _forward(self, forward: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in self._chosen:
            return forward(module, *args, **kwargs)
        args, kwargs = map_tensors(widen, (args, kwargs))
        with torch.autocast(self.job.device, enabled=False):
            return forward(module, *args, **kwargs)
