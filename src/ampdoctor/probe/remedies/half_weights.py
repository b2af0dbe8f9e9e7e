from __future__ import annotations

from typing import Any

import torch

from .. import private
from ..patching import Function, Patches
from ..tensors import DTYPES, HALF, map_tensors, weights_of, widen
from . import Remedy

ABOUT = {
    "title": "frozen weights stored in half",
    "does": "Stores the weights of linear and convolution layers that never change in the half dtype, so that "
    "autocast has nothing to cast.",
    "applies": "Inference, or a frozen part of a model in training.",
    "numbers": "The same products. A checkpoint written by this job holds those weights rounded to half.",
    "options": {},
    "half_only": True,
}

_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.ConvTranspose2d)
# A teacher that follows a moving average is frozen too, yet needs fp32. It shows within a few calls.
_CALLS_WATCHED = 4


class Implementation(Remedy):
    order = 15

    def set_up(self) -> None:
        self._calls: dict[int, int] = {}
        self._digests: dict[int, float] = {}
        self._unchanging: dict[int, list[torch.Tensor]] = {}
        self._originals: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._halves: dict[int, torch.Tensor] = {}
        self._stored: set[int] = set()

    def activate(self, undo: Patches) -> None:
        undo.callback(self._restore)

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        dtype = self._dtype()
        if id(model) in self._stored and self._learns() and any(w.requires_grad for w in self._unchanging[id(model)]):
            # The script has gone on to fine-tune what was frozen.
            self._restore()
            self._halves.clear()
            del self._calls[id(model)], self._unchanging[id(model)]
        if id(model) in self._stored or dtype is None:
            return
        calls = self._calls[id(model)] = self._calls.get(id(model), 0) + 1
        if calls == 1:
            self._digests.update({id(weight): _digest(weight) for weight in self._frozen(model)})
        if calls == _CALLS_WATCHED:
            frozen = self._frozen(model)
            self._unchanging[id(model)] = [w for w in frozen if self._digests.get(id(w)) == _digest(w)]
        if self._unchanging.get(id(model)):
            self._stored.add(id(model))
            with torch.inference_mode(False):
                for weight in self._unchanging[id(model)]:
                    self._originals.append((weight, weight.data if self.job.measuring else None))
                    # The same copy in every block, since a CUDA graph is tied to its address.
                    if id(weight) not in self._halves:
                        self._halves[id(weight)] = weight.data.to(dtype)
                    weight.data = self._halves[id(weight)]

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        if id(model) not in self._stored or self.job.precision != "as-written":
            return call

        # Half weights need autocast, also in a call that the script makes without it.
        def under_autocast(*args: Any, **kwargs: Any) -> Any:
            if private.autocast_dtype(self.job.device):
                return call(*args, **kwargs)
            with self.job.autocasting.imposed(self.job.device, self._unchanging[id(model)][0].dtype):
                return map_tensors(widen, call(*args, **kwargs))

        return under_autocast

    def stores_weights(self, model: torch.nn.Module) -> bool:
        return id(model) in self._stored

    def shadowed_bytes(self) -> int:
        return sum(4 * weight.numel() for weight, original in self._originals if original is not None)

    def _learns(self) -> bool:
        return torch.is_grad_enabled() and bool(self.job.trains or self.job.registry.optimizers())

    def _dtype(self) -> torch.dtype | None:
        job = self.job
        asked = [dtype for device, dtype in job.autocasting.asked if device == job.device]
        dtype = asked[0] if job.precision == "as-written" and len(asked) == 1 else DTYPES.get(job.precision)
        return dtype if dtype in HALF else None

    def _frozen(self, model: torch.nn.Module) -> list[torch.Tensor]:
        trained = set(map(id, weights_of(*self.job.registry.optimizers())))
        weights = {
            id(w): w for part in model.modules() if isinstance(part, _LAYERS) for w in part.parameters(recurse=False)
        }
        # A weight that is tied to an embedding would change what the embedding returns.
        shared = {
            id(w) for part in model.modules() if not isinstance(part, _LAYERS) for w in part.parameters(recurse=False)
        }
        return [
            weight
            for key, weight in weights.items()
            if weight.dtype == torch.float32
            and key not in trained
            and key not in shared
            and not (weight.requires_grad and self._learns())
        ]

    def _restore(self) -> None:
        with torch.inference_mode(False):
            for weight, original in self._originals:
                weight.data = weight.data.float() if original is None else original
        self._originals.clear()
        self._stored.clear()


def _digest(weight: torch.Tensor) -> float:
    return float(weight.detach().flatten()[:4096].abs().sum(dtype=torch.float64))
