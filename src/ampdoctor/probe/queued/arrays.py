"""Small summaries of large arrays, made on the host."""

from __future__ import annotations

import importlib
import math
from functools import cache
from typing import Any

from ..wire import Vector

# Each of these frameworks is built on it, and has imported it by now.
numpy: Any = importlib.import_module("numpy")

DTYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}
HALF = ("fp16", "bf16")
_BUCKETS, _CHUNK, _SAMPLED = 64, 1 << 20, 256


def dtype_name(dtype: Any) -> str | None:
    """None for all but the floating types."""
    return DTYPE_NAMES.get(
        dtype if type(dtype) is str else getattr(dtype, "name", None) or getattr(dtype, "__name__", "")
    )


def on_host(array: Any) -> Any:
    return numpy.asarray(array.asnumpy() if hasattr(array, "asnumpy") else array)


def is_finite(array: Any) -> bool:
    """Minus infinity passes, since masks are made of it."""
    return bool((on_host(array).astype("float32") < math.inf).all())


@cache
def _signs() -> Any:
    return 2.0 * numpy.random.RandomState(0).randint(2, size=_CHUNK) - 1


def sketch(array: Any) -> Any:
    """A random projection. It is linear and keeps lengths to about 10%, so the distance of two stands for theirs."""
    values, total = on_host(array).reshape(-1), numpy.zeros(_BUCKETS)
    for number, start in enumerate(range(0, len(values), _CHUNK)):
        chunk = values[start : start + _CHUNK].astype("float64")
        signed = chunk * numpy.roll(_signs()[: len(chunk)], number)
        total += numpy.pad(signed, (0, -len(chunk) % _BUCKETS)).reshape(-1, _BUCKETS).sum(0)
    return total


def sample(array: Any) -> Any:
    values = on_host(array).reshape(-1)
    if len(values) > _SAMPLED:
        values = values[numpy.random.RandomState(0).randint(len(values), size=_SAMPLED)]
    return values.astype("float64")


def as_json(values: Any) -> Vector:
    return [value if math.isfinite(value) else None for value in values.tolist()]
