from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax

from ...probe.core.patching import Function
from ...probe.jax.rewriting import Plan
from .spec import SMALLEST_PRODUCT, padding


def planned(plan: Plan) -> Plan:
    return replace(plan, product=_padded)


def _padded(bind: Function, left: Any, right: Any, parameters: dict[str, Any]) -> Any:
    """The last axis of either operand is contiguous, and so is any axis that is summed over beside one."""
    (summed, other_summed), (batch, _) = parameters["dimension_numbers"]
    inner = math.prod(left.shape[axis] for axis in summed)
    if batch or parameters.get("out_sharding") or left.size * right.size < SMALLEST_PRODUCT * max(1, inner):
        return bind(left, right, **parameters)
    last, other_last = left.ndim - 1, right.ndim - 1
    pairs = [pair for pair in zip(summed, other_summed) if pair[0] == last or pair[1] == other_last]
    result = bind(
        _pad(left, {last, *(pair[0] for pair in pairs)}),
        _pad(right, {other_last, *(pair[1] for pair in pairs)}),
        **parameters,
    )
    kept = [size for axis, size in enumerate(left.shape) if axis not in summed]
    kept += [size for axis, size in enumerate(right.shape) if axis not in other_summed]
    return jax.lax.slice(result, [0] * len(kept), kept)


def _pad(array: Any, axes: set[int]) -> Any:
    widths = [(0, padding(size) if axis in axes else 0) for axis, size in enumerate(array.shape)]
    return jax.numpy.pad(array, widths) if any(after for _, after in widths) else array
