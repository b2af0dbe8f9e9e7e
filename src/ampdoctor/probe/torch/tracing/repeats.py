"""Leaves Dynamo's guards out of a run of like calls. They take a third of the host's time for a decoder's token."""

from __future__ import annotations

import inspect
from types import CodeType, FunctionType
from typing import Any

import torch

from ...core.patching import Function
from . import dynamo

_MOST_LOOKS = 4  # one that settles nothing has checked the guards in vain


class Repeats:
    """Only the calls themselves change the model. So a trace whose guards still hold after it has run keeps them."""

    def __init__(self) -> None:
        self._latest: tuple[Any, CodeType | None] = (None, None)
        self._settled: Function | None = None
        self._looks = 0

    def settled(self, compiled: Function, *values: Any) -> Function | None:
        """What to call in place of `compiled`, once two calls in a row have met one trace's guards."""
        kind = (compiled, _kind(values))
        if self._settled is None or kind != self._latest[0]:
            self._settled, self._looks = None, self._looks + 1
            if self._looks > _MOST_LOOKS:
                return None
            function = inspect.unwrap(compiled)
            code = dynamo.whole_trace(function, values)
            is_repeated = code is not None and code is self._latest[1] and kind == self._latest[0]
            self._settled = FunctionType(code, function.__globals__) if code and is_repeated else None
            self._latest = kind, code
        return self._settled


def _kind(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return type(value), value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if type(value) is dict:
        return {name: _kind(each) for name, each in value.items()}
    return list(map(_kind, value)) if type(value) in (tuple, list) else value
