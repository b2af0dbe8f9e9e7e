"""What a traced function holds: its operators by name, and its variables."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..core.frames import is_users
from ..queued.arrays import HALF, dtype_name
from ..queued.recording import Operator

_KINDS = {"MatMul": "matmul", "Einsum": "matmul", "Conv": "convolution", "CudnnRNN": "rnn"}


@dataclass
class Traced:
    graph: Any = None
    learns: bool = False
    half: str | None = None  # of its products and convolutions
    weights: list[Any] = field(default_factory=list)
    state: list[Any] = field(default_factory=list)  # every floating variable
    multiplies: bool = True

    @property
    def applies_gradients(self) -> bool:
        return bool(self.weights) and not (self.learns or self.multiplies)

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)


def traced_from(graph: Any) -> Traced:
    operations = list(_operations(graph))
    heavy = [dtype_name(each.outputs[0].dtype) for each in operations if kind_of(each.type) and each.outputs]
    state = [each for each in graph.variables if dtype_name(each.dtype)]
    return Traced(
        graph,
        any("gradient_tape/" in each.name or "gradients/" in each.name for each in operations),
        next((dtype for dtype in heavy if dtype in HALF), None),
        [each for each in state if each.trainable and len(each.shape)],
        state,
        bool(heavy),
    )


def operators_of(graph: Any) -> dict[str, Operator]:
    return {each.name: _operator(each) for each in _operations(graph)}


def kind_of(name: str) -> str | None:
    return next((kind for part, kind in _KINDS.items() if part in name and "Convert" not in name), None)


def _operations(graph: Any) -> Iterator[Any]:
    yield from graph.get_operations()
    for function in graph._functions.values():
        inner = getattr(function, "graph", None)
        yield from inner.get_operations() if inner is not None else ()


def _operator(operation: Any) -> Operator:
    frames = [frame for frame in operation.traceback or () if is_users(frame.filename)]
    site = (os.path.abspath(frames[-1].filename), frames[-1].lineno) if frames else None
    scope = operation.name.removeprefix("gradient_tape/").split("/")[:-1]
    dtype = next(filter(None, (dtype_name(each.dtype) for each in (*operation.inputs, *operation.outputs))), None)
    shapes = [tuple(size or 0 for size in each.shape) for each in operation.inputs[:2] if each.shape.rank is not None]
    kind = kind_of(operation.type) or ("cast" if operation.type == "Cast" else "other")
    if operation.type == "MatMul" and len(shapes) == 2:
        flips = (operation.get_attr("transpose_a"), operation.get_attr("transpose_b"))
        shapes = [shape[::-1] if flipped else shape for shape, flipped in zip(shapes, flips)]
    module = ".".join(part for part in scope if part[:1].islower()) or None
    return Operator(operation.type, kind, tuple(shapes), dtype, site, module, operation.name.startswith("gradient"))
