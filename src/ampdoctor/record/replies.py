"""Turns the probe's replies into the record's types, which have the same fields."""

from typing import TypeVar

import msgspec

_Saved = TypeVar("_Saved")


def saved_as(reply: object, kind: type[_Saved]) -> _Saved:
    return msgspec.convert(msgspec.to_builtins(reply), kind)
