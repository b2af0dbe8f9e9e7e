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
    lines: set[wire.Site] = set()
    modules: set[str] = set()

    def add(place: wire.Place) -> None:
        if place.module is not None and place.module in places.torchs_layers:
            modules.add(place.module)
        elif place.file and place.line:
            lines.add((place.file, place.line))

    add(found.place)
    pending, seen = deque(nodes), set(nodes)
    while pending and len(lines) + len(modules) < _MOST_PARTS and len(seen) < _MOST_NODES:
        node = pending.popleft()
        if place := places.of_node(node):
            is_elsewhere = place.module != found.place.module or place.module in places.torchs_layers
            if is_elsewhere and (place.op in _PRODUCTS or "attention" in (place.op or "")):
                continue
            add(place)
        earlier = [each for each, _ in node.next_functions if each is not None and each not in seen]
        pending += earlier
        seen.update(earlier)
    return replace(found, leading_lines=sorted(lines), leading_modules=sorted(modules))
