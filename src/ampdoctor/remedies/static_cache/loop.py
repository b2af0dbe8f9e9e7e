"""Ends an answer in our own loop, since transformers' launches dozens of kernels for each token and then waits for it.

Theirs makes the first tokens. Ours goes on only if it would have given the model the same arguments for the latest.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...probe.core.patching import Function

Inputs = dict[str, Any]
_COUNTERS = ("position_ids", "cache_position")
_WHOLE = "full_attention"
_TOKENS_BEFORE = 3  # the first comes from the prompt


class _Ended(Exception):
    """Leaves transformers' loop with the whole texts."""


class Answer:
    def __init__(self) -> None:
        self.calls: list[Inputs] = []  # the model's latest two

    def note_call(self, inputs: Inputs) -> None:
        self.calls = [*self.calls[-1:], inputs]

    def sample(self, sample: Function, model: Any, prompts: torch.Tensor, **given: Any) -> Any:
        """In place of `GenerationMixin._sample`."""
        library, criteria = sys.modules["transformers"], given.get("stopping_criteria")
        kinds = sorted(type(each).__name__ for each in criteria or ())
        if kinds not in (["MaxLengthCriteria"], ["EosTokenCriteria", "MaxLengthCriteria"]) or given.get("synced_gpus"):
            return sample(model, prompts, **given)

        def take_over(texts: torch.Tensor, *_: Any, **__: Any) -> bool:
            # From inside their loop, so that whatever they have set up for decoding stays in force.
            if texts.shape[1] == prompts.shape[1] + _TOKENS_BEFORE and len(self.calls) == 2:
                rest = _Rest(model, texts, given)
                if rest.can_follow(*self.calls):
                    raise _Ended(rest.run(self.calls[-1]))
            return False

        try:
            stopping = library.StoppingCriteriaList([*(criteria or ()), take_over])
            return sample(model, prompts, **{**given, "stopping_criteria": stopping})
        except _Ended as ended:
            return ended.args[0]


class _Rest:
    def __init__(self, model: Any, texts: torch.Tensor, given: dict[str, Any]) -> None:
        config, criteria, device = given["generation_config"], given["stopping_criteria"], texts.device
        self._model, self._begun, self._samples = model, texts, config.do_sample
        self._longest = max(criteria.max_length, texts.shape[1])
        self._places = torch.arange(self._longest, device=device)
        self._processors = list(map(_quicker, given["logits_processor"]))
        # A twin run reads the scores where such a list is called. A full one would inspect each member for each token.
        self._processors.insert(0, sys.modules["transformers"].LogitsProcessorList())
        self._pad: Any = getattr(config, "_pad_token_tensor", None)
        ends = [each.eos_token_id.to(device).flatten() for each in criteria if hasattr(each, "eos_token_id")]
        self._ends: Any = ends[0] if ends else None
        self._has_ended = torch.isin(texts[:, -_TOKENS_BEFORE:], ends[0]).any(-1, keepdim=True) if ends else None

    def can_follow(self, before: Inputs, latest: Inputs) -> bool:
        length = self._begun.shape[1]
        if length == self._longest or self._model.device != self._begun.device:
            return False
        if self._has_ended is not None:
            # We call the model once more than they do, so it must know the padding.
            words = getattr(self._model.get_input_embeddings(), "num_embeddings", 0)
            if self._pad is None or not 0 <= int(self._pad) < words or self._has_ended.all():
                return False
        mask = latest.get("attention_mask")
        if isinstance(mask, Mapping) and list(mask) == [_WHOLE]:  # a window would close places later
            mask = mask[_WHOLE]
        if not isinstance(mask, torch.Tensor) or mask.dim() != 4:
            return False
        return _are_equal(self._following(before, self._begun[:, -2:-1], length - 1), latest)

    def run(self, inputs: Inputs) -> torch.Tensor:
        length, tokens = self._begun.shape[1], self._begun[:, -1:].clone(memory_format=torch.contiguous_format)
        texts = torch.nn.functional.pad(self._begun, (0, self._longest - length))
        have_all_ended: Callable[[], bool] = bool
        while length < self._longest:
            inputs = self._following(inputs, tokens, length)
            logits = self._model(**inputs).logits
            # Only now, so that the GPU has work meanwhile. Nothing has been drawn for this token yet.
            if have_all_ended():
                break
            tokens = self._chosen(texts[:, :length], logits[:, -1].float())
            if self._has_ended is not None:
                tokens = torch.where(self._has_ended, self._pad, tokens)
                self._has_ended |= tokens.eq(self._ends).any(-1, keepdim=True)
                have_all_ended = _read_later(self._has_ended.all())
            texts[:, length : length + 1] = tokens
            length += 1
        return texts[:, :length].contiguous()

    def _following(self, inputs: Inputs, tokens: torch.Tensor, length: int) -> Inputs:
        """The arguments of the call for the last of `length` tokens, from those of the call before."""
        given = inputs["attention_mask"]
        mask = given if isinstance(given, torch.Tensor) else given[_WHOLE]
        opened = mask.index_fill(-1, self._places[length - 1], True if mask.dtype is torch.bool else 0)
        counters = {name: inputs[name] + 1 for name in _COUNTERS if inputs.get(name) is not None}
        return {
            **inputs,
            **counters,
            "input_ids": tokens,
            "attention_mask": opened if mask is given else {_WHOLE: opened},
        }

    def _chosen(self, texts: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for process in self._processors:
            scores = process(texts, scores)
        return torch.multinomial(scores.softmax(-1), 1) if self._samples else scores.argmax(-1, keepdim=True)


def _quicker(processor: Any) -> Any:
    """The two that bar an early end make their mask anew for each token."""
    kind = type(processor).__name__
    if kind == "MinLengthLogitsProcessor":
        shortest = processor.min_length
    elif kind == "MinNewTokensLengthLogitsProcessor":
        shortest = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor
    barred: list[torch.Tensor] = []

    def process(texts: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if texts.shape[1] >= shortest:
            return scores
        if not barred:
            barred.append(processor(texts, torch.zeros_like(scores)).isinf())
        return scores.masked_fill(barred[0], -torch.inf)

    return process


def _read_later(flag: torch.Tensor) -> Callable[[], bool]:
    """Gives a function that waits for the flag alone, and not for what is launched after it."""
    if not flag.is_cuda:
        return flag.__bool__
    copy, copied = flag.to("cpu", non_blocking=True), torch.cuda.current_stream(flag.device).record_event()
    return lambda: copied.synchronize() or bool(copy)


def _are_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, torch.Tensor):
        return isinstance(theirs, torch.Tensor) and ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    if isinstance(ours, Mapping):
        is_alike = isinstance(theirs, Mapping) and ours.keys() == theirs.keys()
        return is_alike and all(_are_equal(each, theirs[name]) for name, each in ours.items())
    return ours is theirs or (type(ours) is type(theirs) is int and ours == theirs)
