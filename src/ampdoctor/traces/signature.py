"""An operator's recorded inputs. They stay undecoded JSON until a report needs them."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

_DTYPES = {
    "float": "fp32",
    "double": "fp64",
    "c10::Half": "fp16",
    "c10::BFloat16": "bf16",
    "c10::Float8_e4m3fn": "fp8",
    "c10::Float8_e4m3fnuz": "fp8",
    "c10::Float8_e5m2": "fp8",
}
FLOATING = frozenset(_DTYPES.values())
_NOT_TENSORS = {"", "Scalar", "ScalarList", "TensorList", "GenericList", "Int", "Bool", "Double", "None"}
_LARGEST_DIMENSION = 2**48


class RawSignature(NamedTuple):
    shapes: bytes = b""
    dtypes: bytes = b""
    strides: bytes = b""
    arguments: bytes = b""
    stack: str = ""  # the 2021 dialect keeps the Python stack on the operator


class Signature(NamedTuple):
    """Shapes, dtypes and strides are parallel lists over the tensor inputs."""

    shapes: list[list[int]]
    dtypes: list[str]
    strides: list[list[int]]
    arguments: list[Any]


@lru_cache(maxsize=4096)
def decode(raw: RawSignature) -> Signature:
    shapes, types, strides = _list(raw.shapes), _list(raw.dtypes), _list(raw.strides)
    if len(types) == len(shapes):
        tensors = [i for i, name in enumerate(types) if isinstance(name, str) and name not in _NOT_TENSORS]
        tensors = [i for i in tensors if _is_shape(shapes[i])]
        dtypes = [_DTYPES.get(types[i], types[i]) for i in tensors]
    else:
        tensors = [i for i, shape in enumerate(shapes) if shape and _is_shape(shape)]
        dtypes = []
    has_strides = len(strides) == len(shapes) and all(_is_shape(strides[i]) for i in tensors)
    return Signature(
        [shapes[i] for i in tensors],
        dtypes,
        [strides[i] for i in tensors] if has_strides else [],
        [_literal(text) for text in _list(raw.arguments)],
    )


def _list(raw: bytes) -> list[Any]:
    try:
        value = msgspec.json.decode(raw) if raw else []
    except (ValueError, RecursionError):
        return []
    return value if isinstance(value, list) else []


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and all(type(size) is int and 0 <= size < _LARGEST_DIMENSION for size in value)


def _literal(text: object) -> Any:
    """The whole numbers, lists of them and booleans that describe an operator's geometry; None for the rest."""
    if not isinstance(text, str) or len(text) > 80:
        return None
    try:
        value = json.loads(text.lower())
    except ValueError:
        return None
    items = value if isinstance(value, list) else [value]
    return value if all(isinstance(item, int) for item in items) else None
