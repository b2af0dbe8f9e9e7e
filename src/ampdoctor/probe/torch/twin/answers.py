"""Follows transformers' `generate` token by token. Its answers alone cannot tell a fault from a near tie."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ... import wire
from ...core.patching import Function, Patches
from .sketch import as_json, sketch, thinned

_MOST_TOKENS, _MOST_ROWS, _BUCKETS = 2048, 8, 16


def with_answer(call: Function, /, *args: Any, **kwargs: Any) -> tuple[Any, wire.Answer | None]:
    """The call's output, and how it chose its tokens if it did."""
    answer = wire.Answer()

    def process(original: Function, processors: Any, tokens: Any, scores: Any, *rest: Any, **options: Any) -> Any:
        if len(answer.scores) < _MOST_TOKENS:
            answer.read.append(hash(tuple(sketch(tokens).tolist())))
            answer.scores.append(as_json(sketch(thinned(_centred(scores))).view(-1, _BUCKETS).sum(0)))
        return original(processors, tokens, scores, *rest, **options)

    with Patches() as patches:
        if module := sys.modules.get("transformers.generation.logits_process"):
            patches.wrap(module.LogitsProcessorList, "__call__", process)
        output = call(*args, **kwargs)
    sequences = getattr(output, "sequences", output) if answer.scores else None
    if isinstance(sequences, torch.Tensor) and sequences.dim() == 2 and sequences.dtype is torch.long:
        answer.texts = sequences[:_MOST_ROWS, :].tolist()
    return output, answer if answer.scores else None


def _centred(scores: torch.Tensor) -> torch.Tensor:
    """An offset changes no choice."""
    values = scores.detach().float()
    is_masked = values <= wire.MASKED
    mean = values.masked_fill(is_masked, 0).sum(-1, keepdim=True) / (~is_masked).sum(-1, keepdim=True)
    return (values - mean).masked_fill(is_masked, 0)
