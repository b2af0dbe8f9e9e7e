"""Notes the lines of the script that make its layers and optimizers, so that an edit can find them."""

from __future__ import annotations

from typing import Any

import torch

from ..core.frames import user_site
from ..core.patching import ByIdentity, Function
from ..wire import Site
from .job import Job
from .taps import module_paths
from .tensors import HALF

_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.LayerNorm, torch.nn.GroupNorm)


class Origins:
    def __init__(self, job: Job) -> None:
        self.sites: ByIdentity[Site | None] = ByIdentity()
        self.casts_at: dict[Site, None] = {}
        self._job = job
        for name in ("half", "bfloat16", "to"):
            job.patches.wrap(torch.nn.Module, name, self._cast)
        job.patches.wrap(torch, "set_default_dtype", self._set_default)
        for kind in (*_LAYERS, torch.optim.Optimizer):
            job.patches.wrap(kind, "__init__", self._made)

    def of_layers(self, paths: list[str]) -> dict[str, Site]:
        known = module_paths(self._job)
        found = ((known.get(id(layer)), site) for layer, site in self.sites.items())
        return {path: site for path, site in found if path and site and path in paths}

    def _cast(self, cast: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = next((weight.dtype for weight in module.parameters()), None)
        result = cast(module, *args, **kwargs)
        if (
            before not in HALF
            and next((each.dtype for each in module.parameters()), None) in HALF
            and (site := user_site())
        ):
            self.casts_at[site] = None
        return result

    def _set_default(self, set_default: Function, dtype: torch.dtype) -> None:
        set_default(dtype)
        if dtype in HALF and (site := user_site()):
            self.casts_at[site] = None

    def _made(self, construct: Function, made: Any, *args: Any, **kwargs: Any) -> None:
        construct(made, *args, **kwargs)
        self.sites[made] = user_site()
