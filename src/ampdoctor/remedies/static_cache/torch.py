from __future__ import annotations

import copy
import inspect
import sys
from typing import Any

import torch

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch import compat
from ...probe.torch.generation import prompts_of, runs_library_code_alone
from ...probe.torch.remedy import Remedy
from ..spec import NoOptions
from .loop import Answer
from .preconditions import call_obstacle, is_memory_short, model_obstacle, setting_of

_SHORTEST, _LONGEST = 128, 4096
_MOST_CACHES = 2  # an epoch's last batch is smaller


class Implementation(Remedy[NoOptions]):
    def set_up(self) -> None:
        # A recorded graph reads its cache where it lies, so each is used again.
        self._caches: ByIdentity[dict[Any, tuple[int, Any]]] = ByIdentity()
        self._is_wrapped = False
        self._cache_for_own_loop: Any = None
        self._answer: Answer | None = None

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        if not self._is_wrapped and (library := sys.modules.get("transformers.generation.utils")):
            undo.set(self, "_is_wrapped", True)
            undo.wrap(library.GenerationMixin, "_sample", self._sample)

    def note_token(self, inputs: dict[str, Any]) -> None:
        if self._answer:
            self._answer.note_call(inputs)

    def _sample(self, sample: Function, *args: Any, **kwargs: Any) -> Any:
        cache = self._cache_for_own_loop
        if cache is None or len(args) != 2 or not any(each is cache for each in kwargs.values()):
            return sample(*args, **kwargs)
        self._answer, self._cache_for_own_loop = Answer(), None
        try:
            return self._answer.sample(sample, *args, **kwargs)
        finally:
            self._answer = None

    def fix_decoding(self, model: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
        prompts = prompts_of(args, kwargs)
        if not hasattr(model, "generation_config") or prompts is None or prompts.dim() != 2 or self.job.trains:
            return None
        if reason := model_obstacle(model) or call_obstacle(model, args, kwargs):
            self.pass_over(reason)
            return None
        new = setting_of(model, kwargs, "max_new_tokens")
        length = prompts.shape[1] + new if new else setting_of(model, kwargs, "max_length")
        cache = self._cache(model, len(prompts) * (setting_of(model, kwargs, "num_return_sequences") or 1), length)
        if cache is None:
            return None
        self._cache_for_own_loop = cache if runs_library_code_alone(model, kwargs) else None
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        return {**_without_its_compiler(kwargs), name: cache}

    def _cache(self, model: Any, rows: int, length: int) -> Any:
        caches, device = self._caches.get(model) or {}, model.device
        key = (rows, device, model.dtype, compat.autocast_dtype(device.type), torch.is_inference_mode_enabled())
        size, cache = caches.pop(key, (0, None))
        if size >= length:
            cache.reset()
        else:
            limit = min(_LONGEST, getattr(model.config, "max_position_embeddings", _LONGEST))
            size = min(limit, max(_SHORTEST, 1 << (length - 1).bit_length()))
            if size < length or is_memory_short(model, rows, size):
                return self.pass_over("a cache for the longest possible answer would be too large")
            cache = sys.modules["transformers"].StaticCache(config=model.config, max_cache_len=size)
            if {type(layer).__name__ for layer in getattr(cache, "layers", ())} != {"StaticLayer"}:
                return self.pass_over("the model's cache has layers of another kind, such as sliding windows")
        self._caches[model] = dict([*caches.items(), (key, (size, cache))][-_MOST_CACHES:])
        return cache


def _without_its_compiler(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Given such a cache, transformers would compile the model, with laxer guards than ours."""
    if kwargs.get("generation_config") is None:
        return {**kwargs, "disable_compile": True}
    configuration = copy.deepcopy(kwargs["generation_config"])
    configuration.disable_compile = True
    return {**kwargs, "generation_config": configuration}
