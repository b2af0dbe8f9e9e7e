"""The lines and layers that compute an operator's input, where rounding may have made it a zero or a one."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Any

from ... import wire
from .places import Places

_MOST_PARTS, _MOST_NODES = 8, 200
_PRODUCTS = ("addmm", "mm", "bmm", "baddbmm", "convolution", "embedding")


def with_lead_up(found: wire.Overflow, places: Places, nodes: list[Any]) -> wire.Overflow:
    """Goes back from these autograd nodes, as far as a product in another module."""
    parts, pending, seen = [found.place], deque(nodes), set(nodes)
    while pending and len(_distinct(parts, places)) < _MOST_PARTS and len(seen) < _MOST_NODES:
        node = pending.popleft()
        if place := places.of_node(node):
            is_elsewhere = place.module != found.place.module or place.module in places.torchs_layers
            if is_elsewhere and (place.op in _PRODUCTS or "attention" in (place.op or "")):
                continue
            parts.append(place)
        earlier = [each for each, _ in node.next_functions if each is not None and each not in seen]
        pending += earlier
        seen.update(earlier)
    distinct = _distinct(parts, places)
    return replace(
        found,
        leading_lines=sorted(part for part in distinct if isinstance(part, tuple)),
        leading_modules=sorted(part for part in distinct if isinstance(part, str)),
    )


def _distinct(parts: list[wire.Place], places: Places) -> set[str | wire.Site | None]:
    return {
        part.module
        if part.module in places.torchs_layers
        else (part.file, part.line)
        if part.file and part.line
        else None
        for part in parts
    }
