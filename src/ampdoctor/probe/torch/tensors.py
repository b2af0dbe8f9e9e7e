"""Walks the tensors in a model's inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

_LEAVES = (type(None), bool, int, float, str)
# Other tensor classes, such as sharded tensors and attention biases, give operators a meaning of their own.
ORDINARY: set[type] = {torch.Tensor, torch.nn.Parameter}
HALF = (torch.float16, torch.bfloat16)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Containers in which nothing changed are returned as they are."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(change, item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) in _LEAVES:
        return value
    is_mapping = type(value) is dict or isinstance(value, MutableMapping)
    if not is_mapping and (not dataclasses.is_dataclass(value) or isinstance(value, type)):
        return value
    result = value
    for key, old in list(value.items() if is_mapping else getattr(value, "__dict__", {}).items()):
        new = map_tensors(change, old)
        if new is not old:
            result = copy.copy(value) if result is value else result
            (result if is_mapping else vars(result))[key] = new
    return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def those_of_class(kind: type, tensors: list[torch.Tensor], function: Any) -> list[torch.Tensor]:
    """For a `__torch_function__`, which would call itself for ever if it missed the tensor that it was called for."""
    found = [tensor for tensor in tensors if type(tensor) is kind]
    if not found:
        raise TypeError(f"{function} was given a tensor in a container that ampdoctor does not know")
    return found


def floats_in(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point() and is_plain(tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32) if tensor.dtype in HALF else tensor


def weights_of(*optimizers: Any) -> list[torch.Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def state_tensors(optimizers: list[Any], parameter: torch.Tensor) -> Iterator[tuple[dict[str, Any], str]]:
    """Where the optimizers keep a tensor of the parameter's shape."""
    for optimizer in optimizers:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if key != "step" and isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                yield state, key


def laid_out_as(pattern: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """No copy is made where only the strides of axes of length 1 differ, as between a 1x1 kernel's two layouts."""
    if all(size == 1 or ours == theirs for size, ours, theirs in zip(tensor.shape, tensor.stride(), pattern.stride())):
        return tensor.as_strided(pattern.shape, pattern.stride())
    return torch.empty_like(pattern).copy_(tensor)
