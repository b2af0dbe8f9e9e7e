"""The state in which a forward pass ran, so that it can run again with the same result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import compat
from .autocasting import own_autocast


class Moment:
    def __init__(self, device: torch.device, draws: bool = True) -> None:
        """`draws` is False for a pass that is known to draw no random numbers."""
        self._device, self._draws = device, draws
        self._dtype = compat.autocast_dtype(device.type)
        self._states = [generator.get_state() for generator in self._generators()]

    def has_drawn(self, on_host: bool = False) -> bool:
        pairs = list(zip(self._generators(), self._states))[: 1 if on_host else None]
        return not all(torch.equal(generator.get_state(), state) for generator, state in pairs)

    def rewind(self) -> None:
        for generator, state in zip(self._generators(), self._states):
            generator.set_state(state)

    @contextmanager
    def again(self) -> Iterator[None]:
        now = Moment(self._device, self._draws)
        self.rewind()
        try:
            with own_autocast(self._device.type, self._dtype), torch.enable_grad():
                yield
        finally:
            now.rewind()

    def _generators(self) -> list[torch.Generator]:
        if not self._draws:
            return []
        on_device = [torch.cuda.default_generators[self._device.index]] if self._device.type == "cuda" else []
        return [torch.default_generator, *on_device]
