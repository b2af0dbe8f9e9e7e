"""Looks at the values of every half-precision equation in one call, without running the call itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import numpy as jnp

from .. import wire
from ..queued.arrays import HALF, dtype_name
from . import equations
from .jitting import Call
from .program import Program
from .rewriting import Rewriter
from .variants import trace

_FP16_LIMIT = 65504.0
# Other results are never larger than their inputs, or hold the lowest value as a mask.
_GROWING = (*equations.HEAVY, "mul", "div", "exp", "reduce_sum", "integer_pow", "square", "cumsum")
_ARITHMETIC = (*_GROWING, equations.CAST, "add", "add_any", "sub", "log", "rsqrt", "sqrt", "pow", "scan", "while")
_MOST_RANGES, _NOTABLE_FLUSH = 200, 0.1
_SMALLEST_FP16 = 2.0**-25
_NEEDED_TO_TRACE = ("static_", "axis_", "in_axes", "devices")  # of the options of jit and pmap


class _Watcher:
    def __init__(self, finds_flushes: bool) -> None:
        self.seen: list[tuple[wire.Place, str, bool]] = []  # with its dtype, and whether it is in the backward pass
        self.figures: list[Any] = []  # the largest input and result, and the share that became zero
        self._finds_flushes = finds_flushes

    def __call__(self, equation: Any, scope: str, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        name, backward = equation.primitive.name, equations.is_backward(scope)
        dtype = dtype_name(getattr(results[0], "dtype", None)) if results else None
        if name not in _ARITHMETIC or dtype not in HALF or not results[0].size:
            return
        floating = [jnp.asarray(each, "float32") for each in inputs if dtype_name(getattr(each, "dtype", None))]
        flushed = 0.0
        if self._finds_flushes and backward and dtype == "fp16" and name in (equations.CAST, "mul", "div") and floating:
            exact = floating[0] if name == equations.CAST else getattr(jax.lax, name)(*floating)
            flushed = ((exact != 0) & (abs(exact) < _SMALLEST_FP16)).sum() / jnp.maximum(1, (exact != 0).sum())
        file, line = equations.site_of(equation) or (None, None)
        self.seen.append((wire.Place(file, line, equations.module_of(scope), name), str(dtype), backward))
        largest_input = jnp.stack([_largest(each) for each in floating] or [jnp.zeros(())]).max()
        self.figures.append(jnp.stack([largest_input, _largest(results[0].astype("float32")), flushed]))


def _largest(values: Any) -> Any:
    """Infinity for a NaN too. Minus infinity is taken for a mask."""
    sizes = jnp.where(values == -jnp.inf, 0, jnp.where(jnp.isnan(values), jnp.inf, abs(values)))
    return sizes.max(initial=0)


def inspect(call: Call, program: Program, rewriter: Rewriter, step: int, deep: bool) -> wire.Inspection:
    """Its overflow is the first value that is not finite, if made from finite ones. A sound step may have one too."""
    watcher, function = _Watcher(deep), call.function
    options = {key: value for key, value in function.options.items() if key.startswith(_NEEDED_TO_TRACE)}

    def figures(*args: Any, **kwargs: Any) -> Any:
        closed, _ = trace(Call(function, args, kwargs), program, rewriter.plan)
        replace(rewriter, watcher=watcher).evaluate(closed, [])
        return jnp.stack(watcher.figures) if watcher.figures else jnp.zeros((0, 3))

    figures.__wrapped__ = function.function  # type: ignore[attr-defined]  # JAX reads the arguments' names there
    key = ("inspecting", id(program), rewriter.plan, deep)
    jitted, first = function.kept.setdefault(key, (function.jit(figures, **options), watcher))
    found = call.run(jitted)
    rows = (found.max(0) if function.is_mapped else found).tolist()
    seen = list(zip(first.seen, rows))
    ranges = [
        wire.Range(place, dtype, largest)
        for (place, dtype, backward), (_, largest, _) in seen
        if not backward and place.op in _GROWING and largest < _limit(dtype)
    ]
    overflows = (
        wire.Overflow(place, given, dtype, backward) if given < math.inf else None
        for (place, dtype, backward), (given, largest, _) in seen
        if largest >= _limit(dtype)
    )
    flushes = (wire.Rounding(place, share) for (place, _, _), (_, _, share) in seen if share > _NOTABLE_FLUSH)
    ranges = sorted(ranges, key=lambda each: -each.largest)[:_MOST_RANGES]
    return wire.Inspection(step, ranges, next(overflows, None), flushed=next(flushes, None))


def _limit(dtype: str) -> float:
    """XLA may keep more range inside a fusion than the dtype has."""
    return _FP16_LIMIT + 16 if dtype == "fp16" else math.inf
