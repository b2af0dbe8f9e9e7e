from __future__ import annotations

from ...probe.torch.remedy import Remedy
from .spec import Options


class Implementation(Remedy[Options]):
    """It acts in `probe/apex`, since `amp.initialize` comes before any model call."""
