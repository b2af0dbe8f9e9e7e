"""The models and the calls of `generate` for which a cache of a fixed size is known to give the same tokens."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ...probe.torch import compat

_PLAIN_ARGUMENTS = (
    "inputs",
    "input_ids",
    "attention_mask",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
)
# Each of these calls the model in another way, or shows the cache's size to the script.
_MUST_BE_OFF = (
    "assistant_early_exit",
    "cache_implementation",
    "compile_config",
    "dola_layers",
    "guidance_scale",
    "output_attentions",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "return_dict_in_generate",
    "token_healing",
)


def setting_of(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    """As `generate` resolves it: its keyword, or the configuration that it is given, or the model's."""
    if name in kwargs:
        return kwargs[name]
    configurations = (kwargs.get("generation_config"), model.generation_config)
    return next((value for each in configurations if (value := getattr(each, name, None)) is not None), None)


def model_obstacle(model: Any) -> str | None:
    mixin, config = sys.modules["transformers.generation.utils"].GenerationMixin, model.config
    prepare = model.prepare_inputs_for_generation
    adapter = getattr(getattr(prepare, "__self__", None), "active_peft_config", None)
    is_prepared_as_usual = type(model).prepare_inputs_for_generation is mixin.prepare_inputs_for_generation and (
        "prepare_inputs_for_generation" not in vars(model) or not getattr(adapter, "is_prompt_learning", True)
    )
    if config.is_encoder_decoder or not getattr(model, "_can_compile_fullgraph", False) or not is_prepared_as_usual:
        return f"{type(model).__name__} is no plain decoder that supports a static cache"
    if getattr(config, "_attn_implementation", None) not in ("sdpa", "eager"):
        return "its attention is neither SDPA nor eager"
    if model.training or any(map(compat.has_module_hooks, model.modules())):
        return "the model is in training mode, or has hooks"
    if len({weight.device for weight in model.parameters()}) > 1:
        return "the model is spread over several devices"
    return None


def call_obstacle(model: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    unknown = [name for name in kwargs if name not in _PLAIN_ARGUMENTS and not hasattr(model.generation_config, name)]
    unknown += [name for name in _MUST_BE_OFF if setting_of(model, kwargs, name)]
    unknown += ["num_beams"] * ((setting_of(model, kwargs, "num_beams") or 1) > 1)
    unknown += ["use_cache=False"] * (setting_of(model, kwargs, "use_cache") is False)
    if unknown or len(args) > 1:
        return f"generate() is given {unknown[0] if unknown else 'more than its prompts by position'}"
    if not (setting_of(model, kwargs, "max_new_tokens") or setting_of(model, kwargs, "max_length")):
        return "generate() is given neither max_new_tokens nor max_length"
    return None


def is_memory_short(model: Any, rows: int, length: int) -> bool:
    """Reckons with keys and values in fp32 at the model's whole width."""
    config = model.config.get_text_config()
    size = 2 * 4 * config.num_hidden_layers * config.hidden_size * rows * length
    return bool(model.device.type == "cuda" and 10 * size > torch.cuda.mem_get_info(model.device)[0])
