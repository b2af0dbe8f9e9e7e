"""What `probe.start` calls once the script has imported MXNet."""

from __future__ import annotations

from .. import wire
from ..core.adapter import Adapter, Surroundings
from .adapter import MxnetAdapter


def attach(measuring: wire.Measuring, surroundings: Surroundings) -> Adapter:
    return MxnetAdapter(measuring, surroundings)
