"""Looks at autograd graphs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from .tensors import is_plain, laid_out_as


def nodes_behind(tensors: Iterable[torch.Tensor], stop: Container[Any] = ()) -> list[Any]:
    """Every node that a backward pass from `tensors` would reach, without going past those in `stop`."""
    nodes: list[Any] = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
    seen = {None, *nodes}
    for node in nodes:
        if node not in stop:
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)
    return nodes


def leaves_of(nodes: Iterable[Any]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def sources_of(output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> set[int]:
    """The positions of the inputs that get a gradient from `output`."""
    nodes = nodes_behind([output], {tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None})
    reached, leaves = set(nodes), set(map(id, leaves_of(nodes)))
    return {at for at, tensor in enumerate(inputs) if id(tensor) in leaves or tensor.grad_fn in reached}


def has_accumulator_hooks(weight: torch.Tensor) -> bool:
    """DDP, FSDP and Horovod hang their hooks on the node that accumulates a gradient, and keep that node alive.

    So does any autograd graph that uses the weight, so only the answer before a model's first call is exact.
    """
    if not weight.requires_grad or not weight.is_leaf or weight.is_inference():
        return False

    def metadata() -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            return weight.view_as(weight).grad_fn.next_functions[0][0].metadata  # type: ignore[union-attr]

    metadata()["ampdoctor"] = True
    return bool(metadata().pop("ampdoctor", False))


def differentiate(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], cotangents: Sequence[Any], **options: bool
) -> list[Any]:
    """Outputs whose cotangent is None take no part, and inputs that get no gradient give None."""
    used = [at for at, cotangent in enumerate(cotangents) if cotangent is not None and outputs[at].requires_grad]
    if not used:
        return [None] * len(inputs)
    chosen, seeds = [outputs[at] for at in used], [cotangents[at] for at in used]
    return list(torch.autograd.grad(chosen, inputs, seeds, allow_unused=True, **options))


def like_sources(sources: Sequence[torch.Tensor], gradients: Sequence[Any]) -> list[Any]:
    """Other kernels give other layouts. In its source's, a gradient suits the script's views and needs no copy."""
    return [
        laid_out_as(source, gradient)
        if gradient is not None
        and is_plain(gradient)
        and gradient.shape == source.shape
        and gradient.stride() != source.stride()
        else gradient
        for source, gradient in zip(sources, gradients)
    ]


def learns(value: Any) -> bool:
    """For an input, which may require a gradient even while none is recorded."""
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()
