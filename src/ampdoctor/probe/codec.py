"""The messages of `wire` as lines of JSON. The probe may have no library to do this for it."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, TypeVar, Union, get_args, get_origin

from . import wire

_Message = TypeVar("_Message")


class OtherVersion(Exception):
    def __str__(self) -> str:
        return "ampdoctor was upgraded while the job ran, or its nodes have different releases"


def encode(message: object) -> bytes:
    return json.dumps([wire.VERSION, type(message).__name__, message], default=_fields).encode() + b"\n"


def decode(line: bytes | str) -> Any:
    version, name, fields = json.loads(line)
    if version != wire.VERSION:
        raise OtherVersion
    return convert(fields, getattr(wire, name))


def _fields(value: Any) -> Any:
    return [type(value).__name__, vars(value)] if isinstance(value, wire.Order) else vars(value)


def convert(value: Any, kind: type[_Message]) -> _Message:
    """From what JSON gives."""
    converted: _Message = _convert(value, kind)
    return converted


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if value is None:
        return None
    if origin is wire.Order:
        return _convert(value[1], getattr(wire, value[0]))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{each.name: _convert(value[each.name], each.type) for each in dataclasses.fields(kind)})
    if origin is Union:
        return _convert(value, arguments[0])  # every union in a field is an Optional
    if origin is tuple:
        return tuple(map(_convert, value, arguments))
    if origin is list:
        return [_convert(item, arguments[0]) for item in value]
    if origin is dict:
        return {key: _convert(item, arguments[1]) for key, item in value.items()}
    return value
