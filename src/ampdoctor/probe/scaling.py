"""Loss scaling: turns the script's GradScaler off where a variant needs none, and adds one where it does."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any

import torch

from . import private
from .headroom import Headroom
from .patching import Function, Patches
from .tensors import map_tensors, tensors_in, weights_of

# Lower than torch's 65536, so that few of the first updates are skipped.
_INITIAL_SCALE = 1024.0


class Scaling:
    def __init__(self, patches: Patches) -> None:
        self.skipped = 0
        self._wanted: bool | None = None  # None leaves everything as written
        self._scripts: weakref.WeakSet[Any] = weakref.WeakSet()
        self._ours: Any = None
        self._scaled = self._stepped = False
        self.headroom = Headroom(_INITIAL_SCALE)
        patches.wrap(private.scaler_class(), "scale", self._note_scaler)
        for name in ("state_dict", "load_state_dict"):
            patches.wrap(private.scaler_class(), name, self._as_if_enabled)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            # The script may have imported the name before it called `ampdoctor.apply`.
            clip = getattr(torch.nn.utils, name)
            for owner in (torch.nn.utils, torch.nn.utils.clip_grad, sys.modules.get("__main__")):
                if getattr(owner, name, None) is clip:
                    patches.wrap(owner, name, self._before_clipping)
        self.optimizers: Function = list

    @property
    def script_scales(self) -> bool:
        return len(self._scripts) > 0

    def switch(self, precision: str) -> None:
        self._wanted = None if precision == "as-written" else precision == "fp16"
        self._scaled = False
        self.headroom.look_soon()
        for scaler in self._scripts:
            private.enable_scaler(scaler, self._wanted is not False)

    def scale(self) -> float | None:
        """The loss scale in force. Reading it synchronises."""
        scalers = [scaler for scaler in self._scripts if scaler.is_enabled()]
        if not scalers and self._wanted and self._ours is not None:
            scalers = [self._ours]
        return float(scalers[0].get_scale()) if scalers else None

    def scale_loss(self, losses: Any, device: str) -> Any:
        """Only for fp32 weights with an optimizer: GradScaler refuses fp16 gradients."""
        if not self._wanted or self.script_scales:
            return losses
        if self._ours is None:
            self._ours = private.new_scaler(device, _INITIAL_SCALE)
            if self._ours is None:
                return losses
        # Updated here and not after a step, since several optimizers may share one backward pass.
        if self._stepped:
            self._ours.update(self.headroom.take_new_scale())
        if any(loss.dtype is torch.float16 for loss in tensors_in(losses)):
            self.headroom.note_half_loss()
        self._scaled, self._stepped = True, False
        return map_tensors(self._ours.scale, losses)

    @property
    def owns_update(self) -> bool:
        return self._scaled

    def step(self, optimizer: Any) -> Any:
        self.headroom.look(self._ours, self.optimizers)
        self.headroom.note_update()
        self._stepped = True
        return self._ours.step(optimizer)

    def _note_scaler(self, scale: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler is not self._ours and scaler.is_enabled() and scaler not in self._scripts:
            self._scripts.add(scaler)
            private.enable_scaler(scaler, self._wanted is not False)
        return scale(scaler, *args, **kwargs)

    def _as_if_enabled(self, method: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """A disabled scaler saves an empty state, from which the script could not resume without ampdoctor."""
        if scaler not in self._scripts or scaler.is_enabled():
            return method(scaler, *args, **kwargs)
        private.enable_scaler(scaler, True)
        try:
            return method(scaler, *args, **kwargs)
        finally:
            private.enable_scaler(scaler, False)

    def _before_clipping(self, clip: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if self._scaled:
            self.headroom.look(self._ours, self.optimizers)
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            clipped = set(map(id, parameters))
            for optimizer in self.optimizers():
                if any(id(weight) in clipped for weight in weights_of(optimizer)):
                    with contextlib.suppress(RuntimeError):  # already unscaled
                        self._ours.unscale_(optimizer)
        return clip(parameters, *args, **kwargs)
