from __future__ import annotations

import torch

from ..patching import Patches
from . import Remedy

ABOUT = {
    "title": "attention backends",
    "does": "Switches backends of `scaled_dot_product_attention` on or off.",
    "applies": "cuDNN attention plans anew for every sequence length, or the fused backends were switched off.",
    "numbers": "The backends round differently and draw different dropout masks.",
    "options": {"cudnn": "bool", "flash": "bool", "mem_efficient": "bool"},
}


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        backends = torch.backends.cuda
        self._switches = []
        for name, enabled in self.options.items():
            switch = getattr(backends, f"enable_{name}_sdp", None)
            if switch is not None:
                undo.callback(switch, getattr(backends, f"{name}_sdp_enabled")())
                self._switches.append((switch, enabled))

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        for switch, enabled in self._switches:
            switch(enabled)
