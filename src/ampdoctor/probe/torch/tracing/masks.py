"""Takes the attention masks out of a graph that are there only because it was traced.

transformers looks at a mask's values, and leaves out one that hides nothing, or only the future. While it is traced it
cannot look. Attention then computes twice as much, or loses its fused kernel.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...core.patching import Function
from ...wire import LONG_ATTENTION
from .. import compat
from ..tensors import tensors_in

Prepare = Callable[[GraphModule], Function]

_CAUSAL, _OPEN = "causal", "open"


def without_needless_masks(traced: GraphModule, prepare: Prepare, forget: Callable[[], None]) -> Function:
    """`prepare` makes a graph ready to run. `forget` frees what was recorded for one that will not run again."""
    masks = list(dict.fromkeys(filter(None, map(_mask_of, traced.graph.nodes))))
    return _Unmasking(traced, masks, prepare, forget) if _can_run_alone(_behind(masks)) else prepare(traced)


class _Unmasking:
    """Masks that are made from an input are looked at in every call, until one of them differs."""

    def __init__(self, traced: GraphModule, masks: list[Node], prepare: Prepare, forget: Callable[[], None]) -> None:
        self._traced, self._masks, self._prepare, self._forget = traced, masks, prepare, forget
        self._make = _maker(traced, masks)
        self._may_change = any(node.op == "placeholder" for node in _behind(masks))
        self._kinds: list[str | None] = []
        self._run: Function | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._run is None:
            made = self._make(*inputs)
            repays = not self._may_change or any(mask.shape[-2] >= LONG_ATTENTION for mask in made)
            self._kinds = list(map(_kind, made)) if repays else []
            self._run = self._prepare(_without(self._traced, dict(zip(self._masks, self._kinds))))
        elif self._may_change and any(self._kinds) and list(map(_kind, self._make(*inputs))) != self._kinds:
            self._forget()
            self._kinds, self._run = [], self._prepare(self._traced)
        return self._run(*inputs)


def _mask_of(node: Node) -> Node | None:
    is_attention = getattr(node.target, "__name__", None) == "scaled_dot_product_attention"
    mask = node.kwargs.get("attn_mask") if is_attention and not node.kwargs.get("is_causal") else None
    value = mask.meta.get("example_value") if isinstance(mask, Node) else None
    return mask if isinstance(mask, Node) and value is not None and value.dim() == 4 else None


def _behind(nodes: list[Node]) -> set[Node]:
    found, waiting = set(nodes), list(nodes)
    while waiting:
        new = set(waiting.pop().all_input_nodes) - found
        found |= new
        waiting += new
    return found


def _can_run_alone(making: set[Node]) -> bool:
    """A script's own mask stays, since it is there without tracing too."""
    values = tensors_in([node.meta.get("example_value") for node in making])
    return (
        any("transformers/masking_utils.py" in (node.stack_trace or "") for node in making)
        and not any(value.is_floating_point() or compat.tensor_version(value) for value in values)
        and not any("rand" in str(node.target) for node in making if node.op != "placeholder")
    )


def _maker(traced: GraphModule, masks: list[Node]) -> Function:
    graph, making, copies = Graph(), _behind(masks), dict[Node, Node]()
    for node in traced.graph.nodes:
        if node.op == "placeholder" or node in making:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[mask] for mask in masks])
    return GraphModule(traced, graph).forward


def _kind(mask: torch.Tensor) -> str | None:
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    is_open, is_causal = torch.stack([mask.all(), (mask == causal).all()]).tolist()
    return _OPEN if is_open else _CAUSAL if is_causal and mask.shape[-2] == mask.shape[-1] > 1 else None


def _without(traced: GraphModule, kinds: dict[Any, str | None]) -> GraphModule:
    graph, making = copy.deepcopy(traced.graph), _behind(list(kinds))
    for old, node in reversed(list(zip(traced.graph.nodes, graph.nodes))):
        if kind := kinds.get(_mask_of(old)):
            node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": kind == _CAUSAL}
        elif old in making and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    return GraphModule(traced, graph)
