"""Runs chosen source lines and layers in fp32, whatever autocast and the weights' dtype say."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import FrameType
from typing import Any, Union

import torch
from torch.overrides import TorchFunctionMode

from ... import wire
from ...core.frames import locals_of, site_of
from ...core.patching import Function
from .. import compat
from ..autocasting import own_autocast
from ..islands import needs_its_first_argument
from ..tensors import HALF, map_tensors, tensors_in, widen
from .places import Places

Part = Union[str, wire.Site]  # the path of one of torch's own layers, or a line of any other code
_NO_ARITHMETIC = ("__get__", "__set__", "__getitem__", "size", "dim", "numel", "stride", "backward", "item")


class InFp32(TorchFunctionMode):
    def __init__(self, places: Places, device: str, is_chosen: Callable[[Part], bool]) -> None:
        super().__init__()
        self.first: dict[Part, wire.Place] = {}  # of each part that was not chosen and made a half tensor, in order
        self.half_names: dict[Part, set[str]] = {}  # the variables that held one there
        self._places, self._device, self._is_chosen = places, device, is_chosen

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _NO_ARITHMETIC or compat.is_compiling():
            return func(*args, **kwargs)
        module, frame = self._places.caller()
        part = module or (site_of(frame) if frame else "")
        if self._is_chosen(part):
            with contextlib.suppress(RuntimeError), own_autocast(self._device, None):
                return _widened(func, name, args, kwargs)
        result = _with_matching_dtypes(func, args, kwargs)
        if part not in self.first and any(tensor.dtype in HALF for tensor in tensors_in(result)):
            self.first[part], self.half_names[part] = self._places.here(name.strip("_")), _half_names(frame)
        return result


def _widened(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in ("half", "bfloat16"):
        return widen(args[0])
    kept = int(needs_its_first_argument(name) and name not in ("to", "type_as", "contiguous")) or int(
        bool(kwargs.get("inplace"))
    )
    rest, kwargs = map_tensors(widen, (tuple(args[kept:]), kwargs))

    def wide(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    return func(*args[:kept], *map(wide, rest), **{key: wide(value) for key, value in kwargs.items()})


def _with_matching_dtypes(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Without autocast, an island's result has to be cast back before it meets half weights."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        dtypes = {tensor.dtype for tensor in tensors_in((args, kwargs))}
        half = next((dtype for dtype in HALF if dtype in dtypes), None)
        if half is None or torch.float32 not in dtypes:
            raise
    args, kwargs = map_tensors(lambda each: each.to(half) if each.dtype is torch.float32 else each, (args, kwargs))
    return func(*args, **kwargs)


def _half_names(frame: FrameType | None) -> set[str]:
    names = locals_of(frame).items() if frame else ()
    return {name for name, value in names if type(value) is torch.Tensor and value.dtype in HALF}
