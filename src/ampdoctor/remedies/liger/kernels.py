"""Liger's autograd functions, made safe for any backward pass.

Theirs cannot be differentiated twice, and overwrite what they have saved, so that a second pass would be wrong.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...probe.core.patching import Function
from ...probe.torch import compat
from ...probe.torch.tracing.piece import gradients_of


class Kernel(NamedTuple):
    function: Any  # Liger's, which takes two tensors and then the options
    options: tuple[Any, ...]
    plain: Function  # the same in torch's operators

    def __call__(self, first: torch.Tensor, second: torch.Tensor) -> Any:
        return _apply(self, first.contiguous(), second.contiguous())


class _Guarded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *inputs: torch.Tensor) -> Any:
        saved: list[torch.Tensor] = []
        inner = SimpleNamespace(save_for_backward=lambda *tensors: saved.extend(tensors))
        inner.needs_input_grad = context.needs_input_grad[1:]
        output = kernel.function.forward(inner, *inputs, *kernel.options)
        context.save_for_backward(*inputs, *saved)
        del inner.save_for_backward  # only torch may hold them, or checkpointing could not free them
        context.kernel, context.inner = kernel, inner
        return output

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        first, second, *saved = context.saved_tensors
        if compat.keeps_graph() or torch.is_grad_enabled():
            return None, *_plain_gradients(context.kernel.plain, [first, second], cotangent)
        inner = SimpleNamespace(**vars(context.inner), saved_tensors=saved)
        return None, *context.kernel.function.backward(inner, cotangent)[:2]


def _plain_gradients(plain: Function, inputs: list[torch.Tensor], cotangent: torch.Tensor) -> list[Any]:
    with torch.enable_grad():
        stand_ins = [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in inputs]
        output = plain(*stand_ins)
    return gradients_of([output], stand_ins, [cotangent])


_apply = compat.direct_apply(_Guarded)
