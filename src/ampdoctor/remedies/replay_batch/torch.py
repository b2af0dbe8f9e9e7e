from __future__ import annotations

from typing import Any

from ...probe.core.patching import Function, Patches
from ...probe.torch.remedy import Remedy
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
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
