"""A recorded backward pass, and the way in which its gradients reach the script.

Copying a large model's gradients takes milliseconds. So the script gets the weights' gradients where the replay puts
them, for as long as it lets go of them before the next replay, as `zero_grad` does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...probe.torch import compat
from ...probe.torch.tracing.runs import Constants

_OWN_USES = 2  # of a gradient's memory: by our tensor, and by the storage object through which we count


class Backward:
    def __init__(
        self, replay: Callable[[], None], cotangents: list[Any], gradients: list[Any], lend: list[bool]
    ) -> None:
        """It takes `gradients` over. One that shares its memory with any other tensor is always copied."""
        gradients[:] = [None if gradient is None else gradient.data for gradient in gradients]
        self._replay, self._cotangents, self._gradients = replay, cotangents, gradients
        self._held: Constants | None = None  # the cotangents that the recording's memory holds
        storages = {at: each.untyped_storage() for at, each in enumerate(gradients) if each is not None}
        counts, _ = compat.use_counter(list(storages.values()))()
        self._lent = [at for at, count in zip(storages, counts) if lend[at] and count == _OWN_USES]
        self._copied = sorted(set(storages) - set(self._lent))
        self._uses = compat.use_counter([storages[at] for at in self._lent])
        self._at_rest = self._uses()

    def is_lent_out(self) -> bool:
        return self._uses() != self._at_rest

    def replay(self, cotangents: Sequence[Any]) -> list[Any]:
        for static, cotangent in zip(self._cotangents, cotangents) if cotangents is not self._held else ():
            if static is not None:
                static.copy_(cotangent)
        self._held = cotangents if isinstance(cotangents, Constants) else None
        self._replay()
        gradients = list(self._gradients)
        for at in self._lent:
            gradients[at] = gradients[at].data
        for at, copy in zip(self._copied, compat.scaled_copies([gradients[at] for at in self._copied], 1)):
            gradients[at] = copy
        return gradients
