"""Another dtype for a model whose weights the script has cast, with `.half()`, `.to(dtype)` or `.double()`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..core.patching import ByIdentity, Function, Patches
from . import compat
from .outputs import cast_outputs
from .tensors import HALF, map_tensors, state_tensors, tensors_in

_MOST_CALLS_NOTED = 256


class Recasting:
    def __init__(self, optimizers: Callable[[], list[Any]], in_model: Callable[[], bool]) -> None:
        self._optimizers, self._in_model = optimizers, in_model
        self._redirects = self._has_ever_recast = False
        self._written: ByIdentity[dict[int, list[torch.dtype]]] = ByIdentity()  # its inputs' dtypes, by their number
        self._calls_noted = 0
        self._original: dict[int, tuple[torch.dtype, torch.dtype]] = {}  # by model: the script's dtype, and ours
        self._inputs: dict[int, tuple[weakref.ref[torch.Tensor], int, torch.Tensor]] = {}
        self._patches = Patches()

    @property
    def has_recast(self) -> bool:
        return bool(self._original)

    def scripts_dtype(self, model: torch.nn.Module, current: torch.dtype) -> torch.dtype:
        source, target = self._original.get(id(model), (current, current))
        return source if current == target else current

    def shadowed_bytes(self) -> int:
        """The script's inputs that are kept beside their recast copies, and would not exist in that variant."""
        originals = (reference() for reference, _, _ in self._inputs.values())
        return sum(tensor.numel() * tensor.element_size() for tensor in originals if tensor is not None)

    def undo(self) -> None:
        self._patches.close()
        self._redirects = False
        self._original.clear()
        self._inputs.clear()

    def cast_in_place(self, model: torch.nn.Module, source: torch.dtype, target: torch.dtype, everywhere: bool) -> None:
        """For a variant alone. It replaces the nodes that accumulate gradients, and so would lose hooks on those."""
        if id(model) not in self._original:
            self.redirect_casts(source, target, everywhere)
            if not (self._original or compat.has_compiled()):
                self._patches.wrap(torch.Tensor, "lerp_", _lerp_across_dtypes)
                self._patches.wrap(torch, "_foreach_lerp_", _lerp_each_across_dtypes)
            self._original[id(model)], self._has_ever_recast = (source, target), True
            casts = self._cast(model, source, target)
            self._patches.callback(self._cast, model, target, source, casts)

    def with_inputs_cast(
        self, call: Function, source: torch.dtype, target: torch.dtype, casts_back: bool, caches: bool
    ) -> Function:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor.dtype != source else self._input(tensor, target) if caches else tensor.type(target)

        def recast(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_tensors(cast, (args, kwargs))
            output = call(*args, **kwargs)
            # A loss needs the dtype of its targets, which are the script's own.
            return cast_outputs(output, (target,), source) if casts_back else output

        return recast

    def _input(self, tensor: torch.Tensor, target: torch.dtype) -> torch.Tensor:
        """A constant input is cast once, as it would be in a script written for this dtype."""
        version = compat.tensor_version(tensor)
        known = self._inputs.get(id(tensor))
        if known and known[0]() is tensor and known[1] == version:
            return known[2]
        cast = tensor.type(target)
        if version is not None and not tensor.requires_grad:
            key = id(tensor)
            self._inputs[key] = (weakref.ref(tensor, lambda _: self._inputs.pop(key, None)), version, cast)
        return cast

    def redirect_casts(self, source: torch.dtype, target: torch.dtype, everywhere: bool = False) -> None:
        """Makes the script's own `.half()` and `.to(dtype)` give the variant's dtype."""
        if self._redirects or source not in HALF or compat.has_compiled():
            return
        self._redirects = True

        def wanted(dtype: Any) -> Any:
            return target if dtype is source and (everywhere or self._in_model()) else dtype

        def to(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if "dtype" in kwargs:
                kwargs["dtype"] = wanted(kwargs["dtype"])
            return original(tensor, *map(wanted, args), **kwargs)

        self._patches.wrap(torch.Tensor, "to", to)
        name = "half" if source is torch.float16 else "bfloat16"
        self._patches.wrap(torch.Tensor, name, lambda _, tensor, **options: tensor.type(wanted(source)))

    def as_the_script_makes(self, model: torch.nn.Module, inputs: Any, source: torch.dtype, target: torch.dtype) -> Any:
        """An input that was cast to the weights' dtype, or computed from outputs, may still have another variant's."""
        if not self._has_ever_recast:
            self._note_as_written(model, inputs)
            return inputs
        dtypes = [tensor.dtype for tensor in tensors_in(inputs)]
        written = (self._written.get(model) or {}).get(len(dtypes), dtypes)
        if written == dtypes:
            return inputs
        were = iter(written)

        def restore(tensor: torch.Tensor) -> torch.Tensor:
            is_astray = next(were) is source and tensor.is_floating_point() and tensor.dtype is not source
            return tensor.type(target) if is_astray else tensor

        return map_tensors(restore, inputs)

    def _note_as_written(self, model: torch.nn.Module, inputs: Any) -> None:
        if self._calls_noted < _MOST_CALLS_NOTED:
            self._calls_noted += 1
            dtypes = [tensor.dtype for tensor in tensors_in(inputs)]
            self._written[model] = (self._written.get(model) or {}) | {len(dtypes): dtypes}

    def _cast(
        self, model: torch.nn.Module, source: torch.dtype, target: torch.dtype, only: set[int] | None = None
    ) -> set[int]:
        constants = [value for part in model.modules() for value in vars(part).values() if torch.is_tensor(value)]
        optimizers, done = self._optimizers(), set()
        with torch.inference_mode(False), torch.no_grad():
            for tensor in (*model.parameters(), *model.buffers(), *constants):
                if tensor.dtype != source or not tensor.is_leaf or (only is not None and id(tensor) not in only):
                    continue
                gradient, tensor.grad = tensor.grad, None
                tensor.data = tensor.data.type(target)
                tensor.grad = None if gradient is None else gradient.type(target)
                for state, key in state_tensors(optimizers, tensor):
                    state[key] = state[key].type(target)
                done.add(id(tensor))
            for part in model.modules():
                if isinstance(part, torch.nn.RNNBase):
                    part.flatten_parameters()
        return done


def _lerp_across_dtypes(lerp: Function, average: torch.Tensor, end: torch.Tensor, weight: Any) -> Any:
    """A moving average of the weights is never called, and so keeps the script's dtype."""
    return lerp(average, end if end.dtype is average.dtype else end.type(average.dtype), weight)


def _lerp_each_across_dtypes(lerp: Function, averages: Any, ends: Any, *args: Any, **kwargs: Any) -> Any:
    if averages and ends and averages[0].dtype is not ends[0].dtype:
        ends = [end.type(average.dtype) for average, end in zip(averages, ends)]
    return lerp(averages, ends, *args, **kwargs)
