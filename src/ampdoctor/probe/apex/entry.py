"""Notes the level at which the script starts apex amp, and switches it off for PyTorch's own variants.

apex patches torch for good, so each variant gets a process of its own.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from .. import wire
from ..core.adapter import Surroundings
from ..core.frames import user_site
from ..core.library import Library
from ..core.loop import CallPrecision
from ..core.patching import Function, Patches


class Apex(Library):
    def __init__(self, setting: wire.Setting, surroundings: Surroundings) -> None:
        self._setting, self._surroundings = setting, surroundings
        self._scaler: Any = None  # of the latest loss
        self._level: str | None = None
        self._site: wire.Site | None = None
        Patches().wrap(sys.modules["apex.amp"], "initialize", self._initialize)
        Patches().wrap(sys.modules["apex.amp"], "scale_loss", self._scale_loss)

    @property
    def in_use(self) -> bool:
        """Libraries import apex wherever it is installed."""
        return self._level not in (None, "O0")

    def precision(self, seen: CallPrecision) -> CallPrecision:
        return seen._replace(inside="fp16")

    def describe(self, script: wire.Script, device: str) -> wire.Script:
        casts_at = [self._site] if self._site else []
        return replace(script, apex=True, opt_level=self._level, scaler=script.trains, casts_at=casts_at)

    def loss_scale(self) -> float | None:
        return None if self._scaler is None else float(self._scaler.loss_scale())

    @contextmanager
    def _scale_loss(
        self, scale_loss: Function, loss: Any, optimizers: Any, loss_id: int = 0, *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        with scale_loss(loss, optimizers, loss_id, *args, **kwargs) as scaled:
            if self.in_use and self._setting.precision == "as-written":
                self._scaler = sys.modules["apex.amp"]._amp_state.loss_scalers[loss_id]
            yield scaled
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            # After an overflow apex replaces `step` for one call, so no update would end this step.
            is_skipped = getattr(getattr(optimizer, "_amp_stash", None), "already_patched", False)
            if is_skipped and not isinstance(optimizer.step, partial):
                optimizer.step = partial(self._skip, optimizer, optimizer.step)

    def _skip(self, optimizer: Any, skip: Function, *args: Any, **kwargs: Any) -> None:
        skip(*args, **kwargs)
        for adapter in self._surroundings.adapters:
            if adapter.framework == "torch":
                adapter.update_skipped(optimizer)

    def _initialize(self, initialize: Function, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(initialize).bind(*args, **kwargs)
        call.apply_defaults()
        self._level, self._site = call.arguments["opt_level"] if call.arguments["enabled"] else None, user_site()
        if self._setting.precision != "as-written" and self.in_use:
            call.arguments["enabled"] = False
        for use in self._setting.remedies:
            if use.name == "apex-level":
                # These two are errors at some levels.
                call.arguments.update(opt_level=use.options["level"], keep_batchnorm_fp32=None, master_weights=None)
        return initialize(*call.args, **call.kwargs)


def attach_library(measuring: wire.Measuring, surroundings: Surroundings) -> Library:
    return Apex(measuring.setting or wire.Setting(), surroundings)
