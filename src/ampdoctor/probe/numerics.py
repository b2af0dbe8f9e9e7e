"""Compares a setting's outputs, loss and gradients with fp32's, from the same weights, batch and random state.

The script's real step supplies the batch and the gradient of its loss. Before the optimizer moves the weights, the
model is run again on both: under the setting, in strict fp32, and in fp32 with weights and inputs rounded to the
setting's precision. The last shows how much error the dtype alone causes in this model.
"""

from __future__ import annotations

import math
import random
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from .channel import is_distributed
from .job import Job
from .models import Model
from .patching import Function, Patches
from .remedies import moving_to_gpu
from .snapshots import random_state, restored, scalars
from .status import summary_of
from .steps import UPDATE
from .taps import Tap, tapped
from .tensors import floats_in, map_tensors

if TYPE_CHECKING:
    from .loop import Loop

# CUDA graphs are captured on a call's third appearance, and only later ones are replays.
_CALLS_TO_CAPTURE = 4
_VANISHED = 0.1


def check(loop: Loop, order: dict[str, Any]) -> Generator[None, None, dict[str, Any]]:
    job = loop.job
    comparer = _Comparer(job, order["mantissa_bits"])
    before = _weights_digest(job)
    for _ in range(order["steps"]):
        comparer.pending = True
        yield from tapped(loop, comparer, 1)
    # An inference script may make an optimizer only to load a checkpoint.
    updates = job.trains if loop.steps.cycle is None else loop.steps.cycle.level == UPDATE
    updated = _weights_digest(job) != before if updates and job.registry.optimizers() else None
    return {"comparisons": comparer.results, "updated": updated, "unchecked": comparer.unchecked}


def _weights_digest(job: Job) -> list[float]:
    groups = [group for optimizer in job.registry.optimizers() for group in optimizer.param_groups]
    sums = [weight.detach().abs().sum(dtype=torch.float64) for group in groups for weight in group["params"]]
    return [total if math.isfinite(total) else 0.0 for total in map(float, sums)]


class _Run:
    def __init__(self, outputs: list[torch.Tensor], gradients: list[torch.Tensor], state: list[Any]) -> None:
        self.outputs, self.gradients, self.state = outputs, gradients, state


class _Comparer(Tap):
    def __init__(self, job: Job, mantissa_bits: int) -> None:
        self.job, self.bits = job, mantissa_bits
        self.results: list[dict[str, Any]] = []
        self.unchecked: str | None = None
        self.pending = False
        self._recorded: tuple[torch.nn.Module, Function, Any] | None = None
        self._cotangents: dict[int, torch.Tensor] = {}
        self._loss = 0.0
        self._without_noise = False

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        # A second backward pass would upset DDP's and FSDP's bookkeeping, so they get the outputs compared alone.
        with_gradients = self.job.trains and not is_distributed()
        if not self.pending or self._recorded or (with_gradients and not torch.is_grad_enabled()):
            return call

        def recording(*args: Any, **kwargs: Any) -> Any:
            self._recorded = (module, call, _copied((args, kwargs)))
            self._cotangents = {}
            if not with_gradients:
                self._compare()
                return call(*args, **kwargs)
            # Copies, since the hook on a view is lost when the script changes it in place.
            output = map_tensors(lambda t: t.clone() if t.requires_grad else t, call(*args, **kwargs))
            for index, tensor in enumerate(floats_in(output)):
                if tensor.requires_grad:
                    tensor.register_hook(lambda gradient, index=index: self._note_cotangent(index, gradient))
            return output

        return recording

    def _note_cotangent(self, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._cotangents[index] = gradient.detach().clone()

    def after_backward(self, losses: list[torch.Tensor]) -> None:
        if self._recorded and self._cotangents:
            scale = 1.0 if self.job.scaling.script_scales else self.job.scaling.scale() or 1.0
            self._loss = scale * sum(float(loss.detach().float().sum()) for loss in losses)
            self._compare()

    def _compare(self) -> None:
        assert self._recorded is not None
        (module, call, inputs), self._recorded, self.pending = self._recorded, None, False
        try:
            with Patches() as patches:
                # Switching settings would forget that the pending gradients are scaled.
                patches.set(self.job.scaling, "switch", lambda _: None)
                self.results.append(self._measure(module, call, inputs))
        except Exception as error:
            self.unchecked = summary_of(error)

    def _measure(self, module: torch.nn.Module, call: Function, inputs: Any) -> dict[str, Any]:
        job, setting = self.job, self.job.setting
        quiet = self._without_noise
        # The model cannot be moved back, so the reference runs where it now is.
        job.switch({"precision": "ieee", "remedies": moving_to_gpu(setting["remedies"])})
        try:
            drawn = random_state(job.device)
            if not quiet and self._draws_noise(module, call, inputs, drawn):
                self._without_noise = True
            with _dropout_off(module, self._without_noise):
                reference = self._run(module, call, inputs)
                with _rounded_weights(module, self.bits):
                    rounded = self._run(module, call, map_tensors(lambda t: _rounded(t, self.bits), inputs))
        finally:
            job.switch(setting)
        with _dropout_off(module, self._without_noise):
            for _ in range(_CALLS_TO_CAPTURE if self._without_noise and not quiet else 0):
                self._run(module, call, inputs)
            candidate = self._run(module, call, inputs)
        if [tensor.shape for tensor in candidate.outputs] != [tensor.shape for tensor in reference.outputs]:
            return {"mismatch": "its outputs have other shapes"}
        if candidate.state != reference.state:
            return {"mismatch": "the model's Python state no longer advances"}
        # Some models turn any rounding into other gradients, so that a relative error of 1 has to pass.
        if _size(candidate.gradients) < _VANISHED * _size(reference.gradients):
            return {"mismatch": "its gradients vanish"}
        result = {"dropout_off": self._without_noise}
        return {
            **result,
            **self._errors(candidate, reference),
            "rounding": self._errors(rounded, reference, cancelling=False),
        }

    def _draws_noise(self, module: torch.nn.Module, call: Function, inputs: Any, before: list[torch.Tensor]) -> bool:
        """Kernels for other dtypes turn the same random state into other dropout masks."""
        with restored(module, self.job.device), torch.no_grad():
            args, kwargs = _copied(inputs)
            call(*args, **kwargs)
            return not all(map(torch.equal, before, random_state(self.job.device)))

    def _run(self, module: torch.nn.Module, call: Function, inputs: Any) -> _Run:
        with restored(module, self.job.device), torch.set_grad_enabled(bool(self._cotangents)):
            args, kwargs = _copied(inputs)
            outputs = floats_in(call(*args, **kwargs))
            gradients: list[torch.Tensor] = []
            used = {index: cotangent for index, cotangent in self._cotangents.items() if index < len(outputs)}
            weights = [weight for weight in module.parameters() if weight.requires_grad]
            if used and weights:
                cotangents = [cotangent.type(outputs[index].dtype) for index, cotangent in used.items()]
                with self.job.autocasting.imposed(self.job.device, None):
                    found = torch.autograd.grad([outputs[i] for i in used], weights, cotangents, allow_unused=True)
                gradients = [torch.zeros_like(w) if g is None else g.to_dense().clone() for w, g in zip(weights, found)]
            state = [*scalars(module), random.getstate()]
            return _Run([output.detach().clone() for output in outputs], gradients, state)

    def _errors(self, run: _Run, reference: _Run, cancelling: bool = True) -> dict[str, Any]:
        """A yardstick must not be `cancelling`: the terms of its loss error could add up to nothing by chance."""
        outputs = [_relative_error([ours], [theirs]) for ours, theirs in zip(run.outputs, reference.outputs)]
        errors = {"outputs": max(outputs, default=0.0)}
        if run.gradients:
            errors["gradients"] = _relative_error(run.gradients, reference.gradients)
            change = 0.0
            # To first order, which is exact where the model returns its loss.
            for index, cotangent in self._cotangents.items():
                terms = cotangent.float() * (run.outputs[index].float() - reference.outputs[index].float()).nan_to_num(
                    0.0
                )
                change += float((terms if cancelling else terms.abs()).sum())
            errors["loss"] = abs(change / self._loss) if self._loss else 0.0
        return {name: error if math.isfinite(error) else None for name, error in errors.items()}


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


@contextmanager
def _dropout_off(module: torch.nn.Module, off: bool) -> Iterator[None]:
    """Eval mode, except for layers that need training mode for their statistics or their backward pass."""
    with Patches() as patches:
        for part in module.modules() if off else ():
            if isinstance(part, torch.nn.RNNBase):
                patches.set(part, "dropout", 0.0)
            elif not hasattr(part, "running_mean"):
                patches.set(part, "training", False)
        yield
