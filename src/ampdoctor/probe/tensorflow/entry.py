"""What `probe.start` calls once the script has imported TensorFlow."""

from __future__ import annotations

from .. import wire
from ..core.adapter import Adapter, Surroundings
from .adapter import TensorflowAdapter


def attach(measuring: wire.Measuring, surroundings: Surroundings) -> Adapter:
    return TensorflowAdapter(measuring, surroundings)
