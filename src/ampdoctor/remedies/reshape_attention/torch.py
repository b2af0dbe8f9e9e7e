from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function, Patches
from ...probe.torch.operators import Replacement
from ...probe.torch.remedy import Remedy
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
    def replacements(self) -> list[Replacement]:
        return [Replacement(functional, "scaled_dot_product_attention", _attend)]

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        if self.job.differentiates_inputs:
            self.step_aside("the script may take a gradient of a gradient, which fused attention cannot give")


def _attend(
    attend: Function,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    if query.is_nested or query.dim() < 3 or not query.dim() == key.dim() == value.dim():
        return attend(query, key, value, attn_mask, *args, **options)
    given = (query, key, value)
    if options.get("enable_gqa") and (attn_mask is not None or query.shape[-1] % 8):
        groups = query.shape[-3] // key.shape[-3]
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
        options["enable_gqa"] = False
    batch, head_size, value_size = query.shape[:-2], query.shape[-1], value.shape[-1]
    tensors = [query, key, value]
    if not options.get("enable_gqa"):
        batch = torch.broadcast_shapes(batch, key.shape[:-2], value.shape[:-2])
        tensors = [tensor.expand(*batch, -1, -1) for tensor in tensors]
        if len(batch) != 2:
            tensors = [_four_dimensional(tensor) for tensor in tensors]
            if attn_mask is not None and attn_mask.dim() > 2:
                attn_mask = _four_dimensional(attn_mask.expand(*batch, -1, -1))
    padded = -(-max(head_size, value_size) // 8) * 8
    if padded != head_size and options.get("scale") is None:
        tensors[0] = tensors[0] * (padded / head_size) ** 0.5
    tensors = [functional.pad(t, (0, padded - t.shape[-1])) if t.shape[-1] != padded else t for t in tensors]
    tensors = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]
    if all(new.stride() == old.stride() and new.shape == old.shape for new, old in zip(tensors, given)):
        return attend(*tensors, attn_mask, *args, **options)
    # As from the math path, on whose layout the script's views count.
    output = attend(*tensors, attn_mask, *args, **options)[..., :value_size].contiguous()
    return output.reshape(*batch, *output.shape[-2:]) if len(batch) != 2 else output


def _four_dimensional(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, *tensor.shape[-3:])
