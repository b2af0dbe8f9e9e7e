from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ...probe.core.patching import Function, Patches
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy, implementation
from .preconditions import call_obstacle, library_model, model_obstacle
from .spec import Options

_IGNORED_LABEL = -100


class Implementation(Remedy[Options]):
    traces = True  # so it ends with the graphs, without which padding only costs

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        reasons = list(map(model_obstacle, job.registry.modules()))
        of_graphs = implementation("cuda-graphs").obstacles(job).remedy
        return Obstacles(of_graphs or (reasons[0] if reasons and all(reasons) else None))

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if reason := implementation("cuda-graphs").obstacles(self.job).remedy:
            self.step_aside(reason)

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        return partial(self._call, model, call)

    def _call(self, model: torch.nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        by_name = {"input_ids": args[0], **kwargs} if args else kwargs
        if not self._suits(model, args[1:], by_name):
            with Patches() as scope:
                scope.set(self.job, "is_odd_call", True)
                return call(*args, **kwargs)
        length = by_name["input_ids"].shape[1]
        padding = self.options.length - length
        return _cut(call(**_padded(library_model(model), by_name, padding)), length, padding)

    def _suits(self, model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        if self.job.trains and not (torch.is_grad_enabled() or model.training):
            return False  # validation is not traced
        if reason := model_obstacle(model, self.options.length) or call_obstacle(args, kwargs):
            self.pass_over(reason)
            return False
        tokens, labels = kwargs["input_ids"], kwargs.get("labels")
        has_usual_labels = labels is None or _labels_sequences(library_model(model)) or labels.shape == tokens.shape
        return bool(has_usual_labels and 0 < tokens.shape[1] <= self.options.length)


def _labels_sequences(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def _padded(model: Any, kwargs: dict[str, Any], padding: int) -> dict[str, Any]:
    # RoBERTa gives a position to any token that is not its padding token.
    fillers = {"input_ids": getattr(model.config, "pad_token_id", None) or 0, "attention_mask": 0, "token_type_ids": 0}
    if not 0 <= fillers["input_ids"] < model.config.vocab_size:
        fillers["input_ids"] = 0
    if not _labels_sequences(model):
        fillers["labels"] = _IGNORED_LABEL
    if kwargs.get("attention_mask") is None:
        kwargs = {**kwargs, "attention_mask": torch.ones_like(kwargs["input_ids"])}
    return kwargs | {
        name: torch.nn.functional.pad(kwargs[name], (0, padding), value=filler)
        for name, filler in fillers.items()
        if kwargs.get(name) is not None
    }


def _cut(output: Any, length: int, padding: int) -> Any:
    for name, value in list(output.items()) if padding else ():
        if not isinstance(value, torch.Tensor):  # the key-value cache
            value.crop(-padding)
        elif value.dim() == 3:
            output[name] = value[:, :length].clone(memory_format=torch.contiguous_format)
    return output
