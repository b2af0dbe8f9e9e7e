"""Finds out why fp16 or bf16 is slow, no smaller or wrong.

The names in `__all__` are the public API. Every submodule is internal.
"""

import sys as _sys
from typing import TYPE_CHECKING, Any

from ampdoctor.version import VERSION

if TYPE_CHECKING:
    from ampdoctor.api import Diagnosis, apply, diagnose, load, tune
    from ampdoctor.errors import AmpdoctorError

__all__ = ["AmpdoctorError", "Diagnosis", "apply", "diagnose", "load", "step", "tune"]
__version__ = VERSION


def step() -> None:
    """Mark the start of a step, for a loop that ampdoctor cannot find by itself.

    Outside `ampdoctor run` and `ampdoctor tune` it does nothing.
    """
    probe = _sys.modules.get("_ampdoctor.probe.start")
    if probe is not None:
        probe.mark_step()


def __getattr__(name: str) -> Any:
    """Imports the API late, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'ampdoctor' has no attribute {name!r}")
    from ampdoctor import api

    return getattr(api, name)
