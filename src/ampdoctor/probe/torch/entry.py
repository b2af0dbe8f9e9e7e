"""What `probe.start` calls once the script has imported torch."""

from __future__ import annotations

from .. import wire
from ..core.adapter import Adapter, Surroundings
from .applying import apply_recipe as apply_recipe


def attach(measuring: wire.Measuring, surroundings: Surroundings) -> Adapter:
    from .adapter import TorchAdapter  # a real job needs none of it

    return TorchAdapter(measuring, surroundings)


def watch(plan: wire.WatchPlan) -> None:
    from .watching.watcher import install

    install(plan)
