"""Small summaries of large tensors."""

from __future__ import annotations

import math
from functools import cache

import torch

from ..tensors import is_plain

BUCKETS = 64
_CHUNK = 1 << 20
_SAMPLED = 256


@cache
def _signs(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        bits = torch.randint(2, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu")
        return (2 * bits - 1).to(device, torch.float64)


def local(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's values as an ordinary tensor, or None where there are none."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if torch.nn.parameter.is_lazy(tensor) or not is_plain(tensor) or tensor.is_quantized or tensor.is_complex():
        return None
    if type(tensor.detach()) is not torch.Tensor or not tensor.numel() or not tensor.untyped_storage().size():
        return None
    return tensor.detach().cpu() if tensor.device.type == "mps" else tensor.detach()


def sketch(values: torch.Tensor) -> torch.Tensor:
    """A random projection. It is linear and keeps lengths to about 10%, so the distance of two stands for theirs."""
    total = torch.zeros(BUCKETS, dtype=torch.float64, device=values.device)
    for number, chunk in enumerate(values.reshape(-1).split(_CHUNK)):
        signs = _signs(values.device)[: len(chunk)]
        signed = chunk.double() * (signs.roll(number) if number else signs)
        rows = torch.nn.functional.pad(signed, (0, -len(chunk) % BUCKETS)).view(-1, BUCKETS)
        total += torch.ops.aten.sum(rows, [0])  # apex makes torch's own `sum` cast to fp32
    return total


def thinned(values: torch.Tensor) -> torch.Tensor:
    """For a batch, which each step brings anew. An odd stride meets every row and column of a picture."""
    return values.reshape(-1)[:: (values.numel() // _CHUNK) | 1]


def sample(values: torch.Tensor) -> torch.Tensor:
    count = values.numel()
    positions = torch.randint(count, (min(count, _SAMPLED),), generator=torch.Generator().manual_seed(0), device="cpu")
    return (values.reshape(-1) if count <= _SAMPLED else values.take(positions.to(values.device))).double()


def as_json(values: torch.Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
