"""Notes the lines of the script that make its layers and optimizers, so that an edit can find them."""

from __future__ import annotations

from typing import Any

import torch

from ..core.frames import user_site
from ..core.patching import ByIdentity, Function
from ..wire import Site
from .job import Job
from .taps import module_paths

_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.LayerNorm, torch.nn.GroupNorm)


class Origins:
    def __init__(self, job: Job) -> None:
        self.sites: ByIdentity[Site | None] = ByIdentity()
        self._job = job
        for kind in (*_LAYERS, torch.optim.Optimizer):
            job.patches.wrap(kind, "__init__", self._made)

    def of_layers(self, paths: list[str]) -> dict[str, Site]:
        known = module_paths(self._job)
        found = ((known.get(id(layer)), site) for layer, site in self.sites.items())
        return {path: site for path, site in found if path and site and path in paths}

    def _made(self, construct: Function, made: Any, *args: Any, **kwargs: Any) -> None:
        construct(made, *args, **kwargs)
        self.sites[made] = user_site()
