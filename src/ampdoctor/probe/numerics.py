"""Compares a setting's outputs, loss and gradients with fp32's, from the same weights, batch and random state.

The script's real step supplies the batch and the gradient of its loss. Before the optimizer moves the weights, each
model is run again on both: under the setting, in strict fp32, and in fp32 with weights and inputs rounded to the
setting's precision. The last shows how much error the dtype alone causes in this model.
"""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from . import noise
from .channel import is_distributed
from .job import Job
from .models import Model
from .patching import Function, Patches
from .remedies import moving_to_gpu
from .snapshots import random_state, restored, scalars
from .status import summary_of
from .steps import UPDATE
from .taps import Tap, tapped
from .tensors import floats_in, map_tensors, weights_of

if TYPE_CHECKING:
    from .loop import Loop

# CUDA graphs are captured on a call's third appearance, and only later ones are replays.
_CALLS_TO_CAPTURE = 4
_VANISHED = 0.1
_MOST_MODELS, _CALLS_KEPT = 6, 2


def check(loop: Loop, order: dict[str, Any]) -> Generator[None, None, dict[str, Any]]:
    job = loop.job
    comparer = _Comparer(job, order["mantissa_bits"])
    before = _weights_digest(job)
    for _ in range(order["steps"]):
        comparer.begin_step()
        yield from tapped(loop, comparer, 1)
    # An inference script may make an optimizer only to load a checkpoint.
    updates = job.trains if loop.steps.cycle is None else loop.steps.cycle.level == UPDATE
    updated = _weights_digest(job) != before if updates and before else None
    return {"comparisons": comparer.results, "updated": updated, "unchecked": comparer.unchecked}


def _trained_weights(job: Job, *modules: torch.nn.Module) -> list[torch.Tensor]:
    optimised = set(map(id, weights_of(*job.registry.optimizers())))
    return [weight for module in modules for weight in module.parameters() if id(weight) in optimised]


def _weights_digest(job: Job) -> list[float]:
    weights = _trained_weights(job, *job.registry.modules())
    sums = [weight.detach().abs().sum(dtype=torch.float64) for weight in weights]
    return [total if math.isfinite(total) else 0.0 for total in map(float, sums)]


class _Run:
    def __init__(self, outputs: list[torch.Tensor], gradients: list[torch.Tensor], state: list[Any]) -> None:
        self.outputs, self.gradients, self.state = outputs, gradients, state


class _Call:
    """One of the script's own calls of a model, kept so that it can be made again."""

    def __init__(self, model: Model, module: torch.nn.Module, call: Function, inputs: Any) -> None:
        self.number, self.module, self.call, self.inputs = model.number, module, call, _copied(inputs)
        self.grad_mode = torch.is_grad_enabled()
        self.is_frozen = False  # no gradient can reach it
        self.cotangents: dict[int, torch.Tensor] = {}
        self.loss = 0.0

    def note_cotangent(self, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.cotangents[index] = gradient.detach().to_dense().clone()


class _Comparer(Tap):
    """Compares one call of each model in a step."""

    def __init__(self, job: Job, mantissa_bits: int) -> None:
        self.job, self.bits = job, mantissa_bits
        self.results: list[dict[str, Any]] = []
        self.unchecked: str | None = None
        self._compared: set[int] = set()
        self._waiting: dict[int, deque[_Call]] = {}
        self._quieting: dict[int, int] = {}

    def begin_step(self) -> None:
        self._compared.clear()
        self._waiting.clear()

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        if model.number in self._compared or len(self._compared) >= (1 if is_distributed() else _MOST_MODELS):
            return call

        def recording(*args: Any, **kwargs: Any) -> Any:
            recorded = _Call(model, module, call, (args, kwargs))
            # A second backward pass would upset DDP's and FSDP's bookkeeping, so they get the outputs compared alone.
            if not self.job.trains or is_distributed():
                recorded.grad_mode = False
                self._compare(recorded)
                return call(*args, **kwargs)
            # Copies, since the hook on a view is lost when the script changes it in place.
            output = map_tensors(lambda t: t.clone() if t.requires_grad else t, call(*args, **kwargs))
            for index, tensor in enumerate(floats_in(output)):
                if tensor.requires_grad:
                    tensor.register_hook(partial(recorded.note_cotangent, index))
            recorded.is_frozen = not any(tensor.requires_grad for tensor in floats_in(output))
            self._waiting.setdefault(model.number, deque(maxlen=_CALLS_KEPT)).append(recorded)
            return output

        return recording

    def after_backward(self, losses: list[torch.Tensor]) -> None:
        scale = 1.0 if self.job.scaling.script_scales else self.job.scaling.scale() or 1.0
        for number, calls in list(self._waiting.items()):
            ready = [each for each in calls if each.cotangents]
            # A model that learns in another call waits for that one's backward pass.
            if not ready and calls[-1].is_frozen and not self._is_trained(calls[-1].module):
                ready = [calls[-1]]
            if ready and len(self._compared) < _MOST_MODELS:
                del self._waiting[number]
                ready[0].loss = scale * sum(float(loss.detach().float().sum()) for loss in losses)
                self._compare(ready[0])

    def _is_trained(self, module: torch.nn.Module) -> bool:
        return any(weight.requires_grad for weight in _trained_weights(self.job, module))

    def _compare(self, recorded: _Call) -> None:
        self._compared.add(recorded.number)
        try:
            with Patches() as patches:
                # Switching settings would forget that the pending gradients are scaled.
                patches.set(self.job.scaling, "switch", lambda _: None)
                self.results.append({"model": recorded.number, **self._measure(recorded)})
        except Exception as error:
            self.unchecked = summary_of(error)

    def _measure(self, recorded: _Call) -> dict[str, Any]:
        job, setting, module = self.job, self.job.setting, recorded.module
        level = earlier = self._quieting.get(recorded.number, noise.AS_IT_IS)
        # The model cannot be moved back, so the reference runs where it now is.
        job.switch({"precision": "ieee", "remedies": moving_to_gpu(setting["remedies"])})
        try:
            while level < noise.FIXED_SAMPLES and self._draws_noise(recorded, level):
                level = self._quieting[recorded.number] = level + 1
            with noise.quieted(module, level):
                reference = self._run(recorded, recorded.inputs)
                with _rounded_weights(module, self.bits):
                    rounded = self._run(recorded, map_tensors(lambda t: _rounded(t, self.bits), recorded.inputs))
        finally:
            job.switch(setting)
        with noise.quieted(module, level):
            for _ in range(_CALLS_TO_CAPTURE if level != earlier else 0):
                self._run(recorded, recorded.inputs)
            candidate = self._run(recorded, recorded.inputs)
        if [tensor.shape for tensor in candidate.outputs] != [tensor.shape for tensor in reference.outputs]:
            return {"mismatch": "its outputs have other shapes"}
        if candidate.state != reference.state:
            return {"mismatch": "the model's Python state no longer advances"}
        return {
            # Some models turn any rounding into other gradients, so that a relative error of 1 has to pass. And one
            # that has converged in half precision has a small gradient only while its weights are rounded.
            "vanished": _size(candidate.gradients)
            < _VANISHED * min(_size(reference.gradients), _size(rounded.gradients)),
            **_errors(recorded, candidate, reference, _change),
            "rounding": _errors(recorded, rounded, reference, _worst_change),
        }

    def _draws_noise(self, recorded: _Call, level: int) -> bool:
        before = random_state(self.job.device)
        with noise.quieted(recorded.module, level), restored(recorded.module, self.job.device), torch.no_grad():
            args, kwargs = _copied(recorded.inputs)
            recorded.call(*args, **kwargs)
            return not all(map(torch.equal, before, random_state(self.job.device)))

    def _run(self, recorded: _Call, inputs: Any) -> _Run:
        module = recorded.module
        with restored(module, self.job.device), torch.set_grad_enabled(recorded.grad_mode):
            args, kwargs = _copied(inputs)
            outputs = floats_in(recorded.call(*args, **kwargs))
            gradients: list[torch.Tensor] = []
            used = {index: cotangent for index, cotangent in recorded.cotangents.items() if index < len(outputs)}
            # A frozen model, such as a perceptual loss, passes its gradient on through its inputs.
            sources: list[torch.Tensor] = [weight for weight in module.parameters() if weight.requires_grad]
            sources = sources or [tensor for tensor in floats_in((args, kwargs)) if tensor.requires_grad]
            if used and sources:
                cotangents = [cotangent.type(outputs[index].dtype) for index, cotangent in used.items()]
                with self.job.autocasting.imposed(self.job.device, None):
                    found = torch.autograd.grad([outputs[i] for i in used], sources, cotangents, allow_unused=True)
                gradients = [torch.zeros_like(s) if g is None else g.to_dense().clone() for s, g in zip(sources, found)]
            state = [*scalars(module), random.getstate()]
            return _Run([output.detach().clone() for output in outputs], gradients, state)


def _errors(recorded: _Call, run: _Run, reference: _Run, loss_change: Function) -> dict[str, Any]:
    outputs = [_relative_error([ours], [theirs]) for ours, theirs in zip(run.outputs, reference.outputs)]
    errors = {"outputs": max(outputs, default=0.0)}
    if run.gradients:
        errors["gradients"] = _relative_error(run.gradients, reference.gradients)
        change = 0.0
        for index, cotangent in recorded.cotangents.items():
            difference = (run.outputs[index].float() - reference.outputs[index].float()).nan_to_num(0.0)
            change += loss_change(cotangent.float(), difference)
        errors["loss"] = abs(change / recorded.loss) if recorded.loss else 0.0
    return {name: error if math.isfinite(error) else None for name, error in errors.items()}


def _change(cotangent: torch.Tensor, difference: torch.Tensor) -> float:
    """To first order, which is exact where the model returns its loss."""
    return float((cotangent * difference).sum())


def _worst_change(cotangent: torch.Tensor, difference: torch.Tensor) -> float:
    """A loss near zero rests on a few outputs, and one run's errors in those could be small by chance."""
    errors = difference.abs().masked_fill(cotangent == 0, 0)
    return float(cotangent.abs().sum()) * float(errors.max()) if errors.numel() else 0.0


def _relative_error(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    error = size = 0.0
    for mine, reference in zip(ours, theirs):
        reference = reference.float()
        # Masked positions hold minus infinity or the dtype's lowest value.
        masked = (reference < -1e30) & (mine.float() < -6e4)
        error += float(torch.linalg.vector_norm((mine.float() - reference).masked_fill(masked, 0))) ** 2
        size += float(torch.linalg.vector_norm(reference.masked_fill(masked, 0))) ** 2
    return math.sqrt(error / size) if size else error


def _size(tensors: list[torch.Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor.float())) for tensor in tensors))


def _copied(inputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), inputs)


def _rounded(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    """To this many mantissa bits, with fp32's range."""
    if tensor.dtype != torch.float32 or bits >= 23:
        return tensor
    dropped = 23 - bits
    raw = tensor.detach().contiguous().view(torch.int32)
    return ((raw + (1 << (dropped - 1))) & -(1 << dropped)).view(torch.float32)


@contextmanager
def _rounded_weights(module: torch.nn.Module, bits: int) -> Iterator[None]:
    saved = [(weight, weight.detach().clone()) for weight in module.parameters() if type(weight) is torch.nn.Parameter]
    for weight, value in saved:
        weight.data.copy_(_rounded(value, bits))
    try:
        yield
    finally:
        for weight, value in saved:
            weight.data.copy_(value)
