"""Where in the script an operator runs."""

from __future__ import annotations

import os
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ... import wire
from ...core.frames import all_frames, is_users, locals_of, site_of
from .. import compat
from ..tensors import is_plain, tensors_in
from ..twin.sketch import local

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PROBE = os.path.abspath(os.path.join(__file__, "..", "..", "..", "..")) + os.sep


class Places:
    def __init__(self, paths: dict[int, str]) -> None:
        self.paths = paths  # by the id of a module
        self.torchs_layers: set[str] = set()  # the paths of those that hold no line of the user's
        self._by_node: dict[int, wire.Place] = {}

    def here(self, op: str) -> wire.Place:
        """An operator of the backward pass gets the place of its forward one."""
        node = compat.backward_node()
        if node in self._by_node:
            return replace(self._by_node[node], op=op)
        site = module = None
        for frame in all_frames():
            if module is None and (module := self._module_of(frame)) and frame.f_code.co_filename.startswith(_TORCH):
                self.torchs_layers.add(module)
            site = site or (site_of(frame) if is_users(frame.f_code.co_filename) else None)
            if site and module:
                break
        place = place_at(site, module, op)
        if node is None and torch.is_grad_enabled():
            self._by_node.setdefault(compat.latest_node(), place)
        return place

    def of_node(self, node: Any) -> wire.Place | None:
        """Of the forward operator that made it."""
        number = compat.node_number(node)
        return self._by_node.get(number) if number >= 0 else None

    def caller(self) -> tuple[str | None, FrameType | None]:
        """The layer of torch's own that calls the running function; or else the first frame outside torch."""
        for frame in all_frames():
            file = frame.f_code.co_filename
            if file.startswith(_TORCH):
                if module := self._module_of(frame):
                    return module, None
            elif is_users(file) or not file.startswith(_PROBE):
                return None, frame
        return None, None

    def _module_of(self, frame: FrameType) -> str | None:
        code = frame.f_code
        is_forward = code.co_name == "forward" and code.co_argcount > 0
        return self.paths.get(id(locals_of(frame).get(code.co_varnames[0]))) if is_forward else None


class OperatorWatch(TorchDispatchMode):
    """Sees each operator after autocast, with the dtypes in which it really runs."""

    only_watches = True  # and so is no export

    def __init__(self, paths: dict[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places = Places(paths)
        self._process, self._run = os.getpid(), compat.without_dynamo(self.run)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would import Dynamo for that, which takes a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A loader's worker may be forked meanwhile, and sharded tensors call the operator again with their parts.
        if os.getpid() != self._process or any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return func(*args, **(kwargs or {}))
        return self._run(func, name_of(func), args, kwargs or {})

    def run(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def place_at(site: wire.Site | None, module: str | None, op: str | None = None) -> wire.Place:
    return wire.Place(site[0], site[1], module, op) if site else wire.Place(None, None, module, op)


def name_of(operator: Any) -> str:
    return str(operator).partition(".")[2].rpartition(".")[0]


def values_in(value: Any) -> list[torch.Tensor]:
    """The floating-point tensors that have values to read."""
    floats = (tensor for tensor in tensors_in(value) if tensor.is_floating_point() and tensor.element_size() > 1)
    return [values for tensor in floats if is_plain(tensor) and (values := local(tensor)) is not None]


def not_finite(value: Any) -> list[torch.Tensor]:
    """Minus infinity counts, since a loss or a gradient has no use for it."""
    return [values for values in values_in(value) if not bool(values.isfinite().all())]


def outputs_of(args: Any, result: Any) -> list[torch.Tensor]:
    """An operator that returns nothing has written to its first argument."""
    return values_in(args[0] if result is None and args else result)
