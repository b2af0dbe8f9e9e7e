"""The models and the calls for which masked padding on the right is known to leave the result alone."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...probe.torch import compat

_ENCODER_HEADS = ("Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")
_DECODER_HEADS = ("Model", "ForCausalLM", "LMHeadModel", "ForTokenClassification")
_CLASSES = {
    family + head
    for families, heads in (
        (("Bert", "DistilBert", "Electra", "Roberta", "XLMRoberta"), _ENCODER_HEADS),
        (("GPT2", "GPTNeoX", "Llama", "Mistral", "Phi3", "Qwen2", "Qwen3"), _DECODER_HEADS),
    )
    for family in families
    for head in heads
} - {"DistilBertForMaskedLM"}  # its loss is a part, which a script may have replaced
_SHARED_PARTS = ("transformers.activations", "transformers.pytorch_utils", "peft.tuners.lora.layer", "peft.utils.other")
# Each of these treats every token alone.
_TORCH_PARTS = ("Dropout", "Embedding", "Identity", "LayerNorm", "Linear", "ModuleDict", "ModuleList", "ParameterDict")
_ACTIVATIONS = ("GELU", "ReLU", "SiLU", "Tanh")
_FIXED_POSITIONS = ("default", "linear", "llama3", "yarn")
_SHOWS_LENGTHS = ("output_attentions", "output_hidden_states", "chunk_size_feed_forward")
_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids")
_ARGUMENTS = (*_BY_TOKEN, "labels", "num_items_in_batch", "return_dict", "use_cache")


def library_model(model: torch.nn.Module) -> Any:
    """The one inside PEFT's wrapper."""
    is_wrapper = type(model).__module__ == "peft.peft_model"
    return model.get_submodule("base_model.model") if is_wrapper and _is_plain_lora(model) else model


def _is_plain_lora(wrapper: Any) -> bool:
    return all(
        type(config).__name__ == "LoraConfig" and not getattr(config, "alora_invocation_tokens", None)
        for config in wrapper.peft_config.values()
    )


def model_obstacle(model: torch.nn.Module, length: int = 0) -> str | None:
    inner = library_model(model)
    kind = type(inner)
    if kind.__name__ not in _CLASSES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not among the models that are known to ignore padding"
    config = inner.config
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type", "default")) not in _FIXED_POSITIONS:
        return "its position embeddings depend on the sequence's length"
    if getattr(config, "_attn_implementation", None) not in ("sdpa", "eager"):
        return "its attention is neither SDPA nor eager"
    if any(getattr(config, name, None) for name in _SHOWS_LENGTHS) or not getattr(config, "return_dict", True):
        return "it is configured to return more than its result, or to work in chunks"
    window = getattr(config, "sliding_window", None)
    if length > config.max_position_embeddings or (window and length >= window):
        return f"its positions or its attention window do not reach {length} tokens"
    if "_loss_function" in vars(inner) or compat.has_global_module_hooks() or not _is_the_librarys_own(model, inner):
        return "it has hooks, or parts or a loss of the script's own"
    return None


def _is_the_librarys_own(model: torch.nn.Module, inner: torch.nn.Module) -> bool:
    """The libraries that patch these classes, such as Liger Kernel, replace `forward`."""
    parts = compat.all_parts(model)
    if any(map(compat.has_hooks_either_way, parts)):
        return False
    if any("forward" in vars(part) for part in parts[1:]) or not _has_own_forward(model):
        return False
    homes = (type(inner).__module__, "peft.peft_model", "peft.tuners.lora.model", *_SHARED_PARTS)
    return all(_is_known(kind, homes) for kind in set(map(type, parts)))


def _has_own_forward(model: torch.nn.Module) -> bool:
    """Accelerate puts its autocast around it."""
    if "forward" not in vars(model):
        return True
    forward = getattr(model.forward, "__func__", model.forward)
    return "_original_forward" in vars(model) and inspect.unwrap(forward) is inspect.unwrap(type(model).forward)


def _is_known(kind: Any, homes: tuple[str, ...]) -> bool:
    if kind.__module__.startswith("torch.nn."):
        return kind.__name__ in (*_TORCH_PARTS, *_ACTIVATIONS)
    return kind.__module__ in homes and kind.forward.__module__.startswith(("transformers.", "peft.", "torch."))


def call_obstacle(args: Any, kwargs: dict[str, Any]) -> str | None:
    given = {name: value for name, value in kwargs.items() if value is not None}
    if unknown := [name for name in given if name not in _ARGUMENTS] + ["tensors by position"] * bool(args):
        return f"the model is given {unknown[0]}"
    if given.get("return_dict") is False:
        return "the model is asked for a tuple"
    tensors: list[Any] = [given.get("input_ids"), *(given[name] for name in _BY_TOKEN if name in given)]
    if not all(type(each) is torch.Tensor and each.dim() == 2 and each.shape == tensors[0].shape for each in tensors):
        return "the model is given other than a row of tokens, and of its mask, for each sequence"
    return None
