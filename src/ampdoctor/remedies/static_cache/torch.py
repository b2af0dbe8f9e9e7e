from __future__ import annotations

import copy
import inspect
import sys
from typing import Any

import torch

from ...probe.core.patching import ByIdentity
from ...probe.torch import compat
from ...probe.torch.generation import prompts_of
from ...probe.torch.remedy import Remedy
from ..spec import NoOptions
from .preconditions import call_obstacle, is_memory_short, model_obstacle, setting_of

_SHORTEST, _LONGEST = 128, 4096
_MOST_CACHES = 2  # an epoch's last batch is smaller


class Implementation(Remedy[NoOptions]):
    def set_up(self) -> None:
        # A recorded graph reads its cache where it lies, so each is used again.
        self._caches: ByIdentity[dict[Any, tuple[int, Any]]] = ByIdentity()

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
