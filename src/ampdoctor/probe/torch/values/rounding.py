"""Finds the operators at which gradients flush to zero, an average stops moving, or scaled gradients are edited."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ... import wire
from ...core.frames import site_of, user_frames, user_site
from .. import compat
from ..job import Job
from ..tensors import HALF, ORDINARY, map_tensors, weights_of, widen
from .places import outputs_of, place_at, values_in
from .ranges import Ranges

_ADDS = ("add", "sub", "lerp", "addcmul", "addcdiv")
_SAMPLED = 4096
_USUAL_UPDATE = 0.2  # of Adam, as a share of its learning rate
# Ordinary rounding changes a result by under 1%.
_FLUSHED_ERROR = 0.1
_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny


class Rounding(Ranges):
    def __init__(self, paths: dict[int, str], job: Job, deep: bool) -> None:
        super().__init__(paths)
        self.flushed: wire.Rounding | None = None
        self.scaled_edit: list[wire.Place] = []
        self.scaled_update: wire.Place | None = None
        self.unscaled_backward: wire.Place | None = None
        self.half_lines: dict[wire.Site, None] = {}
        self._job, self._deep = job, deep
        self._passes, self._scaled_losses = job.backward_passes, job.precision.scaling.scaled_losses
        self._scaled: set[int] = set()  # the storages of gradients that are not unscaled yet
        self._averages: dict[wire.Place, list[float]] = {}  # the squares of what was lost, and of what was meant
        self._weights: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self._shapes = {weight.shape for module in job.registry.modules() for weight in module.parameters()}

    def unmoved(self) -> float | None:
        """The share of the half-precision weights with a gradient whose update was too small to change them."""
        groups = [group for optimizer in self._job.registry.optimizers() for group in optimizer.param_groups]
        adams = [group for group in groups if "betas" in group]
        rates = {id(each): float(group.get("initial_lr", group["lr"])) for group in adams for each in group["params"]}
        kept = []
        for weight, before, has_gradient in self._weights:
            # Adam's updates are also small in a warm-up, and once the loss is low. Its full rate tells those apart.
            is_coarse = before.abs() * torch.finfo(weight.dtype).eps / 3 >= _USUAL_UPDATE * rates.get(id(weight), 0.0)
            kept.append(((_sample(weight) == before) & is_coarse)[has_gradient])
        return float(torch.cat(kept).double().mean()) if sum(map(len, kept)) else None

    def after_backward(self) -> None:
        weights = [weight for module in self._job.registry.modules() for weight in module.parameters()]
        in_half = [
            weight for weight in weights if weight.dtype in HALF and values_in(weight.grad) and type(weight) in ORDINARY
        ]
        self._weights = [(weight, _sample(weight), _sample(values_in(weight.grad)[0]) != 0) for weight in in_half]
        scaling = self._job.precision.scaling
        if scaling.scalers:
            if scaling.scaled_losses == self._scaled_losses:
                self.unscaled_backward = self.unscaled_backward or place_at(user_site(), None)
            self._scaled_losses = scaling.scaled_losses
            gradients = values_in([weight.grad for weight in weights_of(*self._job.registry.optimizers())])
            self._scaled = set(map(compat.storage_id, gradients))

    def lost_average(self) -> wire.Rounding | None:
        shares = [
            wire.Rounding(place, (lost / meant) ** 0.5) for place, (lost, meant) in self._averages.items() if meant
        ]
        return max(shares, key=lambda each: each.share, default=None)

    def run(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        job, is_backward = self._job, compat.backward_node() is not None
        is_in_loop = not (job.busy or is_backward)
        is_trained = job.backward_passes > self._passes
        if self._scaled and not is_backward and compat.writes_in_place(operator):
            self._note_write(name, args[0], is_in_loop)
        if self._scaled and job.updating and self.scaled_update is None and _reads(self._scaled, args):
            self.scaled_update = place_at(user_site(), None)
        base = name.removeprefix("_foreach_").rstrip("_")
        meant = self._meant(base, args, kwargs) if is_in_loop and is_trained and base in _ADDS else []
        result = super().run(operator, name, args, kwargs)
        outputs = outputs_of(args, result)
        for at, before, exact in meant:
            totals = self._averages.setdefault(self.places.here(name), [0.0, 0.0])
            totals[0] += float((_sample(outputs[at]) - exact).square().sum())
            totals[1] += float((exact - before).square().sum())
        if outputs and outputs[0].dtype in HALF and not getattr(operator, "is_view", False):
            if is_in_loop and not is_trained and (frame := next(user_frames(), None)):
                self.half_lines[site_of(frame)] = None
            if self._deep and self.flushed is None and not compat.writes_in_place(operator):
                self._look_for_flush(operator, name, args, kwargs, outputs[0])
        return result

    def _note_write(self, name: str, target: Any, is_in_loop: bool) -> None:
        written = self._scaled & set(map(compat.storage_id, values_in(target)))
        if "unscale" in name or "zero" in name:
            self._scaled -= written
        elif written and is_in_loop and not self.scaled_edit:
            self.scaled_edit = [wire.Place(*site_of(frame), None, name) for frame in user_frames()]

    def _meant(self, base: str, args: Any, kwargs: dict[str, Any]) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
        """For each half tensor of a weight's shape that is added to: a sample before, and after in exact arithmetic."""
        found = []
        for at, target in enumerate(args[0] if isinstance(args[0], list) else args[:1]):
            if isinstance(target, torch.Tensor) and target.dtype in HALF and target.shape in self._shapes:
                own = [value[at] if isinstance(value, list) else value for value in args]
                with contextlib.suppress(RuntimeError, TypeError):  # operands of other shapes, or an `out`
                    samples = map_tensors(_sample, own)
                    found.append((at, samples[0], getattr(torch, base)(*samples, **kwargs)))
        return found

    def _look_for_flush(
        self, operator: Any, name: str, args: Any, kwargs: dict[str, Any], output: torch.Tensor
    ) -> None:
        if output.dtype is not torch.float16 or "empty" in name or float(output.abs().max()) > 64 * _SMALLEST_NORMAL:
            return
        with contextlib.suppress(RuntimeError, IndexError):  # it has no fp32 form, or no memory is left for it
            wide = {**kwargs, "dtype": torch.float32} if kwargs.get("dtype") in HALF else kwargs
            exact = values_in(operator(*map_tensors(widen, args), **wide))[0]
            if (output - exact).norm() > _FLUSHED_ERROR * exact.norm():
                share = float(((output == 0) & (exact != 0)).sum() / (exact != 0).sum())
                self.flushed = wire.Rounding(self.places.here(name), share)


def _reads(storages: set[int], args: Any) -> bool:
    return not storages.isdisjoint(map(compat.storage_id, values_in(args)))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[:_SAMPLED].to("cpu", torch.float64, copy=True)


def flushed_eps(job: Job) -> float | None:
    """An optimizer's eps, where it is zero in the dtype of its weights."""
    groups = [group for optimizer in job.registry.optimizers() for group in optimizer.param_groups]
    in_fp16 = [group.get("eps") for group in groups if any(weight.dtype is torch.float16 for weight in group["params"])]
    return next((eps for eps in in_fp16 if isinstance(eps, float) and eps and not torch.tensor(eps).half()), None)
