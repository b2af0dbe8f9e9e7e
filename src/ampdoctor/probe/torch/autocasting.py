"""Bends the script's autocast regions to a policy's dtype."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..core.frames import Site, user_site
from ..core.patching import Function, Patches
from . import compat
from .islands import Widening
from .tensors import DTYPES, HALF


class _Regions(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[str, torch.dtype | None]] = []  # what the script asked for, outermost first
        self.widening: list[Patches | None] = []  # for each of those


class Autocasting:
    def __init__(self, patches: Patches, in_model: Callable[[], bool]) -> None:
        self.asked: dict[tuple[str, torch.dtype], Site | None] = {}  # every dtype that the script has asked for
        self.last_entered: torch.dtype | None = None
        self.last_traced: torch.dtype | None = None  # by a compiler, whose code then enters no region
        self.last_island: torch.dtype | None = None  # that of our autocast, if the latest region turned it off
        self.blocks = 0  # the outermost ones so far, each of which begins with an empty cache
        self.block_site: Site | None = None  # of the latest
        self.held_for: str | None = None  # a device on which a half variant's autocast stays on between regions
        self.is_added = False  # the latest model call ran under our autocast, and none of the script's
        self.widened = False  # a region with autocast off was given tensors that only our autocast had made half
        self.precision, self._in_model = "as-written", in_model
        self._regions = _Regions()
        self._defaults = {device: compat.autocast_default(device) for device in ("cpu", "cuda")}
        self._refused: weakref.WeakSet[Any] = weakref.WeakSet()  # regions that torch switched off for want of CUDA
        patches.wrap(torch.autocast, "__init__", self._construct)
        patches.wrap(torch.autocast, "__enter__", self._enter)
        patches.wrap(torch.autocast, "__exit__", self._exit)

    def switch(self, compute: str | None) -> None:
        self.precision, self.is_added = compute or "as-written", False
        # The step boundary usually lies inside a region that was entered under the last variant.
        for device in {device for device, _ in self._regions.open}:
            self._refresh(device)
        self.refresh_held()

    def refresh_held(self) -> None:
        if self.held_for:
            self._refresh(self.held_for)
        torch.clear_autocast_cache()

    def requested(self, device: str) -> torch.dtype | None:
        for entered, dtype in reversed(self._regions.open):
            if entered == device:
                return dtype
        return None

    def is_turned_off(self, device: str) -> bool:
        """Whether the innermost of the script's regions has `enabled=False`."""
        return self.requested(device) is None and any(entered == device for entered, _ in self._regions.open)

    def _refresh(self, device: str) -> None:
        requested = self.requested(device)
        if self.precision == "as-written":
            wanted = requested
        else:
            dtype = DTYPES.get(self.precision)
            wanted = dtype if dtype in HALF and (requested or device == self.held_for) else None
        compat.set_autocast(device, wanted is not None, wanted or self._scripts_default(device))

    def _scripts_default(self, device: str) -> torch.dtype:
        return self.requested(device) or self._defaults.get(device) or compat.autocast_default(device)

    def _construct(
        self,
        construct: Function,
        region: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if compat.is_compiling() or device_type not in self._defaults:
            construct(region, device_type, dtype, enabled, *args, **kwargs)
            return
        # A region that names no dtype would take the variant's, and pass for a change of the script's mind.
        if dtype is None and self.precision != "as-written":
            dtype = self._scripts_default(device_type)
        construct(region, device_type, dtype, enabled, *args, **kwargs)
        if enabled and device_type == "cuda" and not compat.is_region_enabled(region):
            self._refused.add(region)

    def _enter(self, enter: Function, region: Any) -> Any:
        if compat.is_compiling():
            return enter(region)
        device = region.device
        outer = compat.autocast_dtype(device) if self.is_added and device in self._defaults else None
        result = enter(region)
        dtype = compat.autocast_dtype(device)
        if not self._regions.open:
            self.blocks, self.block_site = self.blocks + 1, user_site()
        self._regions.open.append((device, dtype))
        self.last_island = half = None if dtype else outer
        self._regions.widening.append(_widening(half, self._note_widening) if half else None)
        if outer and dtype:
            self.is_added = False
        if dtype is None and region in self._refused and (device, region.fast_dtype) not in self.asked:
            self.asked[device, region.fast_dtype] = user_site()
        if dtype is not None and dtype in HALF:
            self.last_entered = dtype
            self.last_traced = dtype if compat.is_in_compiler() else self.last_traced
            # A variant's own dtype comes back here when a checkpointed block is computed again.
            if dtype is not DTYPES.get(self.precision):
                if (device, dtype) not in self.asked:
                    self.asked[device, dtype] = user_site()
                    self._widen_what_was_cast_for(dtype)
                if self.precision != "as-written":
                    self._refresh(device)
        return result

    def _exit(self, leave: Function, region: Any, *exception: Any) -> Any:
        result = leave(region, *exception)
        if not compat.is_compiling() and self._regions.open:
            self._regions.open.pop()
            widening = self._regions.widening.pop()
            if widening is not None:
                widening.close()
        return result

    def _widen_what_was_cast_for(self, half: torch.dtype) -> None:
        """A wrapper such as Fabric's casts the inputs before its region, and in its first call nobody knew of that."""
        if self.precision != "as-written" and self._in_model() and self._regions.widening[-1] is None:
            self._regions.widening[-1] = _widening(half, lambda: None)

    def _note_widening(self) -> None:
        self.widened = True


def _widening(half: torch.dtype, note: Callable[[], None]) -> Patches:
    """The compiler sets function modes aside between two operators, so none can stay entered there."""
    scope = Patches()
    if not compat.is_in_compiler():
        scope.enter_context(Widening(half, note))
    return scope


@contextmanager
def own_autocast(device: str, dtype: torch.dtype | None) -> Iterator[None]:
    """A region of ampdoctor's own, which is not counted as the script's."""
    was_on, before = compat.autocast_dtype(device) is not None, compat.autocast_default(device)
    compat.set_autocast(device, dtype is not None, dtype or before)
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()
        compat.set_autocast(device, was_on, before)


@contextmanager
def no_autocast_cache() -> Iterator[None]:
    before = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(before)
