"""Finds out why fp16 or bf16 is not faster than fp32.

The names in `__all__` are the public API. Every submodule is internal.
"""

import sys as _sys

__all__ = ["step"]
__version__ = "0.1.0"


def step() -> None:
    """Mark the start of a step, for a loop that ampdoctor cannot find by itself.

    Outside `ampdoctor run` it does nothing.
    """
    probe = _sys.modules.get("_ampdoctor_probe.start")
    if probe is not None:
        probe.mark_step()
