from __future__ import annotations

from typing import Any

from ..patching import Function, Patches
from . import Remedy

ABOUT = {
    "title": "one batch replayed",
    "does": "Feeds one batch again and again, which shows what the step would take with a perfect loader.",
    "applies": "As a proof only: it cannot be part of a recipe.",
    "numbers": "The model sees the wrong data.",
    "options": {},
    "proof_only": True,
}


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        self._batches: dict[int, Any] = {}

    def wrap_loader(self, fetch: Function) -> Function:
        def replay(iterator: Any) -> Any:
            if id(iterator) not in self._batches:
                self._batches[id(iterator)] = fetch(iterator)
            batch = self._batches[id(iterator)]
            # Scripts pop keys from a batch.
            return batch.copy() if isinstance(batch, (dict, list)) else batch

        return replay
