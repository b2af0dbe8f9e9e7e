"""Notices autocast's cache outliving an update, after which the model computes with its old weights."""

from __future__ import annotations

import torch

from ... import wire
from .. import compat
from ..job import Job
from ..models import Model


class StaleCasts:
    """A decoy weight is cached and then zeroed. If a later product of it is not zero, the cache is stale."""

    def __init__(self, job: Job) -> None:
        self.site: wire.Site | None = None  # of the block that keeps the cache
        self._job = job
        self._updates = 0
        self._seen: dict[int, tuple[int, tuple[int, int | None]]] = {}  # by model: the block, and its weights' age
        self._decoys: dict[int, torch.Tensor] = {}

    def note_update(self) -> None:
        self._updates += 1

    def before_model(self, model: Model) -> None:
        autocasting, weight = self._job.precision.autocasting, model.weight
        if self.site or weight is None or not (autocasting.requested(self._job.device) and _is_cached(weight)):
            return
        age = self._updates, compat.tensor_version(weight)
        block, earlier = self._seen.get(model.number, (0, age))
        self._seen[model.number] = autocasting.blocks, age
        if block != autocasting.blocks:
            self._decoys.pop(model.number, None)
        elif age != earlier and model.number not in self._decoys:
            self._decoys[model.number] = decoy = torch.ones(1, 1, dtype=weight.dtype, device=weight.device)
            torch.mm(decoy.requires_grad_(), decoy)
            decoy.data.zero_()
        elif age != earlier and torch.mm(*[self._decoys.pop(model.number)] * 2).item():
            self.site = autocasting.block_site


def _is_cached(weight: torch.Tensor) -> bool:
    is_trained = type(weight) is torch.nn.Parameter and weight.requires_grad and torch.is_grad_enabled()
    return is_trained and weight.dtype is torch.float32 and not compat.has_compiled()
