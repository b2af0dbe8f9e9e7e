from __future__ import annotations

from typing import Any

import torch

from ...probe.core.patching import Function
from ...probe.torch.autocasting import no_autocast_cache
from ...probe.torch.remedy import Remedy
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        def without_cache(*args: Any, **kwargs: Any) -> Any:
            with no_autocast_cache():
                return call(*args, **kwargs)

        return without_cache
