"""Autocast regions inside code that the script compiles. Dynamo enters them once, as it traces, and never again."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from ..core.imports import when_imported
from ..core.patching import ByIdentity, Function, Patches
from . import compat
from .autocasting import Autocasting
from .islands import would_widen

_NOT_IN_FP32 = "a compiled region with autocast off is given half tensors. Cast them with .float()"

# Dynamo's guards read it through this module.
autocasting: Autocasting | None = None


def follow_the_precision(bending: Autocasting, script_compiles: Callable[[], bool], undo: Patches) -> None:
    """Code with such a region is traced again for each precision."""
    undo.set(sys.modules[__name__], "autocasting", bending)
    islands: ByIdentity[tuple[Any, Any]] = ByIdentity()  # the half dtype around each, and its first node

    def enter(original: Function, region: Any, tracer: Any) -> Any:
        result = original(region, tracer)
        if script_compiles():
            compat.guard_value(tracer, __name__, "autocasting", "precision")
            if bending.last_island is not None:
                islands[region] = bending.last_island, next(compat.latest_traced_nodes(tracer))
        return result

    def leave(original: Function, region: Any, tracer: Any, *args: Any) -> Any:
        """Outside compiled code, such tensors become fp32. Here they would stay in half, unnoticed."""
        result = original(region, tracer, *args)
        if island := islands.get(region):
            half, start = island
            inside = takewhile(lambda node: node is not start, compat.latest_traced_nodes(tracer))
            if any(would_widen(node, half) for node in inside):
                raise RuntimeError(_NOT_IN_FP32)
        return result

    def hook(contexts: Any) -> None:
        if autocasting is bending:  # the job may have ended before a later import
            undo.wrap(compat.traced_autocast(contexts), "enter", enter)
            undo.wrap(compat.traced_autocast(contexts), "exit", leave)

    when_imported(compat.TRACED_CONTEXTS, hook)
