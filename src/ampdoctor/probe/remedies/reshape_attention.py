from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ..patching import Function, Patches
from . import Remedy

ABOUT = {
    "title": "attention inputs reshaped",
    "does": "Gives `scaled_dot_product_attention` what its fused kernels need: four dimensions, a contiguous last "
    "one, a head size that is a multiple of 8, and as many key heads as query heads.",
    "applies": "It falls to its math path.",
    "numbers": "The same function; the fused kernels round differently. Zero padding adds nothing to a score.",
    "options": {},
}


class Implementation(Remedy):
    def activate(self, undo: Patches) -> None:
        undo.wrap(functional, "scaled_dot_product_attention", _attend)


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
    output = attend(*tensors, attn_mask, *args, **options)
    output = output[..., :value_size].contiguous() if padded != value_size else output
    return output.reshape(*batch, *output.shape[-2:]) if len(batch) != 2 else output


def _four_dimensional(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, *tensor.shape[-3:])
