from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch import compat
from ...probe.torch.autocasting import own_autocast
from ...probe.torch.operators import Replacement
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import is_plain, map_tensors, tensors_in, widen
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
    """It begins and ends at an update, since a checkpointed block must be computed again as it was the first time."""

    def set_up(self) -> None:
        self._has_begun = self._is_lost = False
        self._dtypes: ByIdentity[dict[int, list[torch.dtype]]] = ByIdentity()  # by model and its number of outputs

    def replacements(self) -> list[Replacement]:
        return [Replacement(functional, "embedding", self._embed), Replacement(functional, "layer_norm", self._norm)]

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        return call if self.job.is_occasional_call else partial(self._with_its_dtypes, model, call)

    def enter_update(self, optimizer: Any, scope: Patches, by_scaler: bool) -> None:
        if self._is_lost:
            self.step_aside("a model gives other outputs than it did at first")
        elif self._dtypes and not self._has_begun:
            self._has_begun = True
            self.job.graph_runners.clear()

    def _with_its_dtypes(self, model: torch.nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        dtypes = [tensor.dtype for tensor in tensors_in(output)]
        known = self._dtypes.get(model) or {}
        if not self._has_begun:
            self._dtypes[model] = known | {len(dtypes): dtypes}
        elif len(dtypes) not in known:
            self._is_lost = True
            return map_tensors(widen, output)
        elif dtypes != known[len(dtypes)]:
            self.edit_obstacle = "the model's outputs would change their dtype"
            wanted = iter(known[len(dtypes)])
            return map_tensors(lambda tensor: widen(tensor) if next(wanted) is torch.float32 else tensor, output)
        return output

    def _acts_on(self, tensor: torch.Tensor) -> bool:
        is_in_step = self._has_begun and (torch.is_grad_enabled() or not self.job.is_occasional_call)
        return is_in_step and compat.autocast_dtype(tensor.device.type) is torch.bfloat16 and is_plain(tensor)

    def _embed(self, embed: Function, *args: Any, **kwargs: Any) -> Any:
        output = embed(*args, **kwargs)
        return output.bfloat16() if output.dtype is torch.float32 and self._acts_on(output) else output

    def _norm(
        self,
        norm: Function,
        input: torch.Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Any:
        # An fp32 input may have an offset, which rounding it first would turn into noise.
        if input.dtype is not torch.bfloat16 or not self._acts_on(input):
            return norm(input, normalized_shape, weight, bias, eps)
        if compat.is_compiling():
            return norm(input, normalized_shape, weight, bias, eps).bfloat16()  # one kernel, with its casts
        weight, bias = (each if each is None else each.bfloat16() for each in (weight, bias))
        with own_autocast(input.device.type, None):
            return norm(input, normalized_shape, weight, bias, eps)
