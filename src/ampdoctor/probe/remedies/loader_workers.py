from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..patching import Function, Patches
from . import Remedy

ABOUT = {
    "title": "loader workers",
    "does": "Raises each DataLoader's `num_workers`, and pins its memory when there is a GPU.",
    "applies": "The step waits for a DataLoader over a map-style dataset.",
    "numbers": "The same samples in the same order. Random augmentations draw from each worker's own generator.",
    "options": {"workers": "int"},
    # A loader that is already running keeps its workers.
    "own_process": True,
}


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        undo.wrap(DataLoader, "__iter__", self._iterate)

    def _iterate(self, iterate: Function, loader: Any) -> Any:
        workers = self.options.get("workers", 4)
        if isinstance(loader.dataset, IterableDataset):
            self.problem = "every worker would repeat the whole of an IterableDataset"
        elif loader.num_workers < workers and torch.utils.data.get_worker_info() is None:
            loader.num_workers, loader.prefetch_factor = workers, loader.prefetch_factor or 2
            loader.pin_memory = loader.pin_memory or torch.cuda.is_initialized()
        return iterate(loader)
