"""Loss scaling: turns the script's GradScaler off where a variant needs none, and adds one where it does."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from typing import Any

import torch

from . import private
from .patching import Function, Patches
from .tensors import is_plain, map_tensors, tensors_in, weights_of

# Lower than torch's 65536, so that few of the first updates are skipped.
_INITIAL_SCALE = 1024.0
# GradScaler doubles only every 2000 steps, and small gradients vanish meanwhile. So until the first overflow, the
# scale is also raised to bring the largest gradient near this, which is 1/256 of fp16's range.
_LARGEST_GRADIENT = 256.0
_MOST_UPDATES_BETWEEN_LOOKS = 256
_LARGEST_SCALE, _LARGEST_FOR_HALF_LOSS = 2.0**24, 2.0**15


class Scaling:
    def __init__(self, patches: Patches) -> None:
        self.skipped = 0
        self._wanted: bool | None = None  # None leaves everything as written
        self._scripts: weakref.WeakSet[Any] = weakref.WeakSet()
        self._ours: Any = None
        self._scaled = self._stepped = False
        self._updates_to_look, self._interval = 0, 1
        self._raise_to: float | None = None
        self._highest, self._ceiling = _INITIAL_SCALE, _LARGEST_SCALE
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
        self._scaled, self._updates_to_look = False, 0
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
            raised, self._raise_to = self._raise_to, None
            self._ours.update(raised)
        if any(loss.dtype is torch.float16 for loss in tensors_in(losses)):
            self._ceiling = min(self._ceiling, _LARGEST_FOR_HALF_LOSS)
        self._scaled, self._stepped = True, False
        return map_tensors(self._ours.scale, losses)

    @property
    def owns_update(self) -> bool:
        return self._scaled

    def step(self, optimizer: Any) -> Any:
        self._look_at_gradients()
        self._updates_to_look -= 1
        self._stepped = True
        return self._ours.step(optimizer)

    def _look_at_gradients(self) -> None:
        """While they are still scaled. Under DDP every rank sees the same ones, and so chooses the same scale."""
        if self._updates_to_look > 0 or self._highest >= self._ceiling:
            return
        # Gradients change fastest at first.
        self._updates_to_look = self._interval = min(2 * self._interval, _MOST_UPDATES_BETWEEN_LOOKS)
        scale = self._ours.get_scale()
        gradients = [weight.grad for weight in weights_of(*self.optimizers())]
        peaks = [
            each.abs().max() for each in gradients if type(each) is torch.Tensor and is_plain(each) and each.numel()
        ]
        largest = float(torch.stack([peak.to(peaks[0]) for peak in peaks]).max()) if peaks else math.inf
        if scale < self._highest or not math.isfinite(largest):
            self._ceiling = 0.0
        elif largest < _LARGEST_GRADIENT / 2:
            # Where all have vanished, they give no hint of how far to go.
            factor = 2.0 ** int(math.log2(_LARGEST_GRADIENT / (largest or 1.0)))
            self._highest = self._raise_to = min(scale * factor, self._ceiling)
            self._updates_to_look = self._interval = 1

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
            self._look_at_gradients()
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            clipped = set(map(id, parameters))
            for optimizer in self.optimizers():
                if any(id(weight) in clipped for weight in weights_of(optimizer)):
                    with contextlib.suppress(RuntimeError):  # already unscaled
                        self._ours.unscale_(optimizer)
        return clip(parameters, *args, **kwargs)
