"""Reads the nodes of a traced graph."""

from __future__ import annotations

from typing import Any

import torch

DEVICES = ("cuda",)


def learning_images(node: Any) -> torch.Tensor | None:
    """The example of its value, where that is a batch of feature maps of a fixed size that needs a gradient."""
    value = getattr(node, "meta", {}).get("example_value")
    if not (isinstance(value, torch.Tensor) and value.dim() == 4 and value.device.type in DEVICES):
        return None
    return value if value.requires_grad and all(type(size) is int for size in value.shape) else None


def arguments_of(node: torch.fx.Node, names: str) -> dict[str, Any]:
    return {**dict(zip(names.split(), node.args)), **node.kwargs}


def side(size: Any) -> int | None:
    """Of a square."""
    sides = tuple(size) if isinstance(size, (tuple, list)) else (size,)
    return sides[0] if sides and isinstance(sides[0], int) and sides[0] == sides[-1] else None
