from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch import compat
from ...probe.torch.gradients import differentiate, leaves_of, nodes_behind
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.replaying import Moment
from ...probe.torch.tensors import map_tensors, tensors_in
from ..spec import NoOptions

_CONSTANTS = (type(None), bool, int, float, str)


def _obstacle(job: Job) -> str | None:
    if job.trains or job.backward_passes or job.registry.optimizers() or job.differentiates_inputs:
        return "the script has an optimizer or takes gradients"
    return None


class Implementation(Remedy[NoOptions]):
    order = 30

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        return Obstacles(_obstacle(job), _obstacle(job))

    def set_up(self) -> None:
        self._studies: ByIdentity[_Study] = ByIdentity()

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        if reason := _obstacle(self.job):
            self.step_aside(reason)

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        return partial(self._call, model, call) if torch.is_grad_enabled() else call

    def _call(self, model: torch.nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not self.job.in_recipe:
            with torch.no_grad():
                return call(*args, **kwargs)
        if not _holds_only_tensors((args, kwargs)) or any(each.requires_grad for each in tensors_in((args, kwargs))):
            return call(*args, **kwargs)
        study = self._studies.get(model)
        if study is None or study.training != model.training:
            study = self._studies[model] = _Study(model)
            output = call(*args, **kwargs)
            if reason := study.conclude(model, output):
                self.step_aside(reason)
            return output
        moment = Moment(study.device, study.draws)
        with torch.no_grad():
            output = call(*args, **kwargs)
        tensors = tensors_in(output)
        if len(tensors) != len(study.learning):
            self.step_aside("the model's outputs keep changing")
            moment.rewind()
            return call(*args, **kwargs)
        again = partial(_call_again, model, study, moment, partial(call, *args, **kwargs))
        weights = [weight for weight in study.weights if weight.requires_grad]
        chosen = [tensor for tensor, learns in zip(tensors, study.learning) if learns]
        if not (weights and chosen):
            return output
        deferred = dict(
            zip(map(id, chosen), _defer(again, chosen, len(weights), *weights, *tensors_in((args, kwargs))))
        )
        return map_tensors(lambda tensor: deferred.get(id(tensor), tensor), output)


class _Study:
    """What one ordinary call shows of a model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.training, self.weights = model.training, list(model.parameters())
        self.device = self.weights[0].device if self.weights else torch.device("cpu")
        self.learning: list[bool] = []
        self.draws = False
        self._moment, self._state = Moment(self.device), _state_of(model)

    def conclude(self, model: torch.nn.Module, output: Any) -> str | None:
        tensors = tensors_in(output)
        self.learning, self.draws = [tensor.requires_grad for tensor in tensors], self._moment.has_drawn()
        if not set(map(id, leaves_of(nodes_behind(tensors)))) <= set(map(id, self.weights)):
            return "the model uses a tensor that needs a gradient and is none of its parameters"
        if len({compat.storage_id(tensor) for tensor in tensors}) < len(tensors):
            return "the model returns views of one tensor"
        is_read_back = self._state != _state_of(model)
        return "a call changes the model's state, and so cannot be repeated" if is_read_back else None


def _state_of(model: torch.nn.Module) -> list[Any]:
    """Batch statistics are left out: they are written, and never read back in the same mode."""
    parts = [part for part in model.modules() if not hasattr(part, "running_mean")]
    values = [value for part in parts for value in (*vars(part).values(), *part.buffers(recurse=False))]
    return [_summary(value) for value in values]


def _summary(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), compat.tensor_version(value)
    return value if isinstance(value, _CONSTANTS) else (id(value), len(value) if isinstance(value, list) else 0)


def _holds_only_tensors(value: Any) -> bool:
    """Other objects, such as a cache, may be changed by the call."""
    if isinstance(value, (tuple, list, dict)):
        return all(map(_holds_only_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (torch.Tensor, *_CONSTANTS))


def _call_again(model: torch.nn.Module, study: _Study, moment: Moment, call: Function) -> list[torch.Tensor]:
    with Patches() as scope, moment.again():
        for part in model.modules():
            scope.set(part, "training", part.training if model.training == study.training else study.training)
            for name, buffer in part.named_buffers(recurse=False):
                scope.set(part, name, buffer.clone())
        return [tensor for tensor, learns in zip(tensors_in(call()), study.learning) if learns]


class _Deferred(torch.autograd.Function):
    is_linear = True

    @staticmethod
    def forward(context: Any, again: Function, outputs: list[torch.Tensor], count: int, *tensors: torch.Tensor) -> Any:
        context.again, context.count = again, count
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)  # autograd then refuses them after a change in place
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        tensors = context.saved_tensors
        weights = tensors[: context.count]
        gradients = differentiate(context.again(), weights, cotangents, create_graph=torch.is_grad_enabled())
        return None, None, None, *gradients, *[None] * (len(tensors) - len(weights))


_defer = compat.direct_apply(_Deferred)
