"""Reads a jaxpr's equations: what each computes, and which line and layer it came from."""

from __future__ import annotations

import math
import os
import re
from typing import Any

from ..core.frames import is_users
from ..queued.arrays import dtype_name
from ..queued.recording import Operator
from ..wire import Site

PRODUCT, CONVOLUTION, CAST = "dot_general", "conv_general_dilated", "convert_element_type"
HEAVY = (PRODUCT, CONVOLUTION)
_KINDS = {PRODUCT: "matmul", CONVOLUTION: "convolution", CAST: "cast"}
_TRANSFORMS = re.compile(r"\w+\(|\)")


def is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """With its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def inner_jaxprs(equation: Any) -> list[Any]:
    values = [each for value in equation.params.values() for each in (value if type(value) is tuple else [value])]
    return [opened(value)[0] for value in values if is_jaxpr(value)]


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def dtype_of(atom: Any) -> str | None:
    return dtype_name(getattr(atom.aval, "dtype", None))


def site_of(equation: Any) -> Site | None:
    return users_line(equation.source_info.traceback)


def users_line(traceback: Any) -> Site | None:
    frames = (frame for frame in (traceback.frames if traceback else ()) if is_users(frame.file_name))
    return next(((os.path.abspath(frame.file_name), frame.line_num) for frame in frames), None)


def scope_of(equation: Any, outer: str) -> str:
    return f"{outer}/{equation.source_info.name_stack}"


def is_backward(scope: str) -> bool:
    return "transpose(" in scope


def module_of(scope: str) -> str | None:
    return ".".join(filter(None, _TRANSFORMS.sub("", scope).split("/"))) or None


def product_sizes(equation: Any) -> tuple[int, int, int, int]:
    """Batch, M, K and N."""
    (summed, other_summed), (batch, other_batch) = equation.params["dimension_numbers"]
    left, right = (atom.aval.shape for atom in equation.invars)
    return (
        math.prod(left[axis] for axis in batch),
        math.prod(size for axis, size in enumerate(left) if axis not in (*summed, *batch)),
        math.prod(left[axis] for axis in summed),
        math.prod(size for axis, size in enumerate(right) if axis not in (*other_summed, *other_batch)),
    )


def multiplications(equation: Any) -> int:
    if equation.primitive.name == PRODUCT:
        return math.prod(product_sizes(equation))
    kernel, channels = equation.invars[1].aval.shape, equation.params["dimension_numbers"].rhs_spec[0]
    return int(math.prod(equation.outvars[0].aval.shape) * math.prod(kernel) // max(1, kernel[channels]))


def operator_of(equation: Any, scope: str, dtype: str | None) -> Operator:
    name = equation.primitive.name
    shapes = tuple(tuple(getattr(atom.aval, "shape", ())) for atom in equation.invars[:2])
    if name == PRODUCT:
        batch, rows, inner, columns = product_sizes(equation)
        shapes = ((batch, rows, inner), (batch, inner, columns))
    kind = _KINDS.get(name, "attention" if "attention" in name else "other")
    return Operator(name, kind, shapes, dtype, site_of(equation), module_of(scope), is_backward(scope))


def allows_tf32(equation: Any) -> bool:
    precision = str(equation.params.get("precision"))
    return equation.primitive.name in HEAVY and "HIGHEST" not in precision and ".F32_" not in f".{precision}"


def widest(dtypes: list[str | None]) -> str | None:
    """In which a product of such operands is computed."""
    known = {dtype for dtype in dtypes if dtype}
    return "fp64" if "fp64" in known else "fp32" if len(known) > 1 else next(iter(known), None)
