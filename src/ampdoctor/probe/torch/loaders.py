"""Watches the script's DataLoaders."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

import torch

from .. import wire
from ..core.frames import user_site
from ..core.patching import Function
from . import compat
from .job import Job


class Loaders:
    def __init__(self, job: Job) -> None:
        self.first: wire.Loader | None = None
        self._uses_gpu = False
        self._registry = job.registry
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()  # a step may draw from several
        self._sites: dict[int, wire.Site | None] = {}  # by the id of the data set
        job.patches.wrap(torch.utils.data.DataLoader, "__init__", self._made)

    def note_fetch(self, iterator: Any) -> bool:
        """True at the start of a pass."""
        if self._registry.latest_iterator() is iterator:
            return False
        self._registry.latest_iterator = weakref.ref(iterator)
        is_new = iterator not in self._iterators
        self._iterators.add(iterator)
        if self.first is None:
            made_at = self._sites.get(id(compat.dataset_of(iterator)))
            self.first = wire.Loader(compat.loader_workers(iterator), user_site(), made_at, compat.batch_size(iterator))
        return is_new

    def watched(self, fetch: Function, iterator: Any) -> Any:
        """Notes whether a loader uses the GPU, and so may wait for the step's kernels."""
        before = _gpu_allocations()
        batch = fetch(iterator)
        self._uses_gpu = self._uses_gpu or _gpu_allocations() != before
        self.first = self.first and replace(self.first, on_host=not self._uses_gpu)
        return batch

    def position(self, loader: Any) -> tuple[int, int] | None:
        iterator = self._registry.latest_iterator()
        if not isinstance(loader, torch.utils.data.DataLoader) or compat.dataset_of(iterator) is not loader.dataset:
            return None
        return compat.batches_handed(iterator) - 1, len(loader)

    def ready_batches(self) -> int | None:
        iterator = self._registry.latest_iterator()
        return None if iterator is None else compat.ready_batches(iterator)

    def _made(self, construct: Function, loader: Any, *args: Any, **kwargs: Any) -> None:
        construct(loader, *args, **kwargs)
        self._sites.setdefault(id(loader.dataset), user_site())


def _gpu_allocations() -> int:
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return sum(torch.cuda.memory_stats(device).get("allocation.all.allocated", 0) for device in devices)
