"""transformers' `generate`, one call of which is one model call."""

from __future__ import annotations

from typing import Any

import torch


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
