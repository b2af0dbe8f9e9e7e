"""What `probe.start` calls once the script has imported JAX."""

from __future__ import annotations

from .. import wire
from ..core.adapter import Adapter, Surroundings
from .applying import apply_recipe as apply_recipe


def attach(measuring: wire.Measuring, surroundings: Surroundings) -> Adapter:
    from .adapter import JaxAdapter  # a real job needs none of it

    return JaxAdapter(measuring, surroundings)
