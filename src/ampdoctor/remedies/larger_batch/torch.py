from __future__ import annotations

from typing import Any

import torch

from ...probe.core.imports import when_imported
from ...probe.core.patching import Function, Patches
from ...probe.torch.generation import prompts_of
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import map_tensors
from .spec import Options


class Implementation(Remedy[Options]):
    def activate(self, undo: Patches) -> None:
        undo.wrap(torch.utils.data.BatchSampler, "__init__", self._sampler)
        when_imported(
            "transformers.generation.utils", lambda each: undo.wrap(each.GenerationMixin, "generate", self._generate)
        )

    def _sampler(self, construct: Function, sampler: Any, *args: Any, **kwargs: Any) -> None:
        construct(sampler, *args, **kwargs)
        sampler.batch_size *= self.options.times

    def _generate(self, generate: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        prompts, times = prompts_of(args, kwargs), self.options.times
        if prompts is None or self.job.registry.latest_iterator() is not None:
            return generate(model, *args, **kwargs)

        def repeated(tensor: torch.Tensor) -> torch.Tensor:
            return torch.cat([tensor] * times) if tensor.dim() and len(tensor) == len(prompts) else tensor

        args, kwargs = map_tensors(repeated, (args, kwargs))
        return generate(model, *args, **kwargs)
