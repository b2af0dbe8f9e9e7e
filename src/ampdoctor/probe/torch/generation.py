"""transformers' `generate`, one call of which is one model call."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch

from ..core.patching import Function
from . import compat

if TYPE_CHECKING:
    from .active import ActiveRemedies

_LIBRARIES = ("torch.", "transformers.", "peft.")


class _Nesting(Protocol):
    nested: Function | None
    active: ActiveRemedies


def prompts_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    given = (*args[:1], *(kwargs.get(name) for name in ("inputs", "input_ids", "inputs_embeds", "input_features")))
    return next((value for value in given if isinstance(value, torch.Tensor) and value.dim()), None)


def new_tokens(model: Any, prompts: torch.Tensor | None, output: Any) -> int:
    """Of all sequences together, with the padding after one that has ended."""
    sequences = getattr(output, "sequences", output)
    if not isinstance(sequences, torch.Tensor) or sequences.dim() != 2:
        return 0
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        given = 1
    else:
        given = prompts.shape[-1] if prompts is not None and not prompts.is_floating_point() else 0
    return len(sequences) * max(0, sequences.shape[1] - given)


def caches_in(kwargs: dict[str, Any]) -> list[str]:
    """Releases of transformers have different names for that argument."""
    return [name for name, value in kwargs.items() if name == "past_key_values" or hasattr(value, "get_seq_length")]


def runs_library_code_alone(model: torch.nn.Module, kwargs: dict[str, Any]) -> bool:
    """Of a model without hooks: whether the script has no way to change it between two tokens."""
    parts = compat.all_parts(model)
    replaced = {name for name in vars(model) if callable(getattr(type(model), name, None))}
    return (
        not (kwargs.get("logits_processor") or kwargs.get("stopping_criteria"))
        and all(kind.__module__.startswith(_LIBRARIES) for kind in set(map(type, parts)))
        and not any("forward" in vars(part) for part in parts)
        and replaced <= {"prepare_inputs_for_generation"}  # PEFT's, since the script's own rules a static cache out
    )


def token_by_token(
    runner: _Nesting, model: torch.nn.Module, run: Function, generate: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Makes each call of the model through `run(call, may_be_traced, ...)`. The first one takes the whole prompt."""
    outer, calls = runner.nested, 0

    def nested(original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        call = partial(outer, original, module) if outer else partial(original, module)
        if module is not model:
            return call(*args, **kwargs)
        runner.nested, calls = outer, calls + 1
        if calls > 1:
            runner.active.note_token(kwargs)
        try:
            return run(call, calls > 1, *args, **kwargs)
        finally:
            runner.nested = nested

    runner.nested = nested
    try:
        return generate(*args, **kwargs)
    finally:
        runner.nested = outer
