"""A library that chooses the precision on top of a framework, as Keras and apex do.

The framework's adapter still finds and times the step. A library's precision is fixed when the model is built, so each
variant gets a process of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

from .. import wire
from .loop import CallPrecision


class Library(ABC):
    sets_variants = False  # itself; otherwise it only steps back, and the adapter sets them

    @property
    @abstractmethod
    def in_use(self) -> bool:
        """Being imported is not enough."""

    @abstractmethod
    def precision(self, seen: CallPrecision) -> CallPrecision:
        """How the model runs, given what the adapter has seen."""

    @abstractmethod
    def describe(self, script: wire.Script, device: str) -> wire.Script: ...

    def loss_scale(self) -> float | None:
        """Its own, where the adapter cannot see it."""
        return None

    def versions(self) -> dict[str, str]:
        return {}


def left_for_adapter(setting: wire.Setting) -> wire.Setting:
    """Where a library sets the variants."""
    return replace(
        setting, precision="as-written", remedies=[use for use in setting.remedies if use.name != "fp32-weights"]
    )
