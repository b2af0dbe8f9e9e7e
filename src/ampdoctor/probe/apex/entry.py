"""Notes the level at which the script starts apex amp, and switches it off for PyTorch's own variants.

apex patches torch for good, so each variant gets a process of its own.
"""

from __future__ import annotations

import inspect
import sys
from dataclasses import replace
from typing import Any

from .. import wire
from ..core.adapter import Surroundings
from ..core.frames import user_site
from ..core.library import Library
from ..core.loop import CallPrecision
from ..core.patching import Function, Patches


class Apex(Library):
    def __init__(self, setting: wire.Setting) -> None:
        self._setting = setting
        self._level: str | None = None
        self._site: wire.Site | None = None
        Patches().wrap(sys.modules["apex.amp"], "initialize", self._initialize)

    @property
    def in_use(self) -> bool:
        """Libraries import apex wherever it is installed."""
        return self._level not in (None, "O0")

    def precision(self, seen: CallPrecision) -> CallPrecision:
        return seen._replace(inside="fp16")

    def describe(self, script: wire.Script, device: str) -> wire.Script:
        casts_at = [self._site] if self._site else []
        return replace(script, apex=True, opt_level=self._level, scaler=script.trains, casts_at=casts_at)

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
    return Apex(measuring.setting or wire.Setting())
