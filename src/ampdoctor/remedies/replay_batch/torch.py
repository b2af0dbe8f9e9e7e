from __future__ import annotations

from typing import Any

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.core.same_batches import own_containers
from ...probe.torch.remedy import Remedy
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
    def activate(self, undo: Patches) -> None:
        self._batches: ByIdentity[Any] = ByIdentity()

    def wrap_loader(self, fetch: Function) -> Function:
        def replay(iterator: Any) -> Any:
            if iterator not in self._batches:
                self._batches[iterator] = fetch(iterator)
            return own_containers(self._batches.get(iterator))

        return replay
