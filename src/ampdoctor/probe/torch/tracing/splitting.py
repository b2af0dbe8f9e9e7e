"""Vets and adapts a graph from Dynamo, and cuts it where the script could look between two of its outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.fx.passes.split_module import split_module

from ...core.patching import Function
from ..tensors import DTYPES
from .runs import needs_gradient

_KNOWN_MODULES = ("torch", "_operator", "operator", "math", "builtins")
_KNOWN_LIBRARIES = ("aten", "prims", "torchvision")
_WATCH_GRADIENTS = ("register_hook", "retain_grad", "backward")


def unknown_operation(traced: torch.fx.GraphModule) -> str | None:
    """Only operators that do nothing but compute may be recorded."""
    for part in traced.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if not _is_known(node):
                return str(getattr(node.target, "__name__", node.target))
    return None


def _is_known(node: torch.fx.Node) -> bool:
    if node.op == "call_method":
        return node.target not in _WATCH_GRADIENTS
    if node.op != "call_function":
        return node.op != "call_module"
    namespace = getattr(node.target, "namespace", None)
    module = getattr(node.target, "__module__", None) or "torch"
    if namespace == "higher_order":
        return str(node.target) == "autograd_function_apply"
    if namespace or module.startswith("torch._ops."):
        return (namespace or module.split(".")[2]) in _KNOWN_LIBRARIES
    is_hook = module.startswith(("torch._dynamo", "torch.distributed")) or node.target is torch.autograd.grad
    return module.partition(".")[0] in _KNOWN_MODULES and not is_hook


def with_all_tensors_given(traced: torch.fx.GraphModule) -> tuple[torch.fx.GraphModule, list[torch.Tensor]]:
    """Dynamo builds a tensor that is marked as static into its graph, where a rehearsal would write into it unseen."""
    if not any(node.op == "get_attr" for node in traced.graph.nodes):
        return traced, []
    graph, held = copy.deepcopy(traced.graph), []
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        if node.op == "get_attr" and isinstance(value := attrgetter(node.target)(traced), torch.Tensor):
            node.op, node.target = "placeholder", node.name
            held.append(value)
            if node is first:
                first = node.next
            else:
                first.prepend(node)
    return (torch.fx.GraphModule(traced, graph) if held else traced), held


def under_policy(traced: torch.fx.GraphModule, compute: str | None) -> torch.fx.GraphModule:
    """The model's own autocast regions are constants in its graph, where the policy's hooks cannot reach them."""
    graph = copy.deepcopy(traced.graph)
    for node in graph.nodes:
        if getattr(node.target, "__name__", None) == "_enter_autocast":
            device, dtype, enabled = (*node.args, None, None)[:3]
            enabled = enabled is not False
            if compute and enabled:
                dtype, enabled = (dtype, False) if compute == "fp32" else (DTYPES[compute], True)
            node.args = (device, dtype, enabled, False)  # a cached cast would be missing from a recording
    return torch.fx.GraphModule(traced, graph)


def with_outputs_detached(traced: torch.fx.GraphModule, places: list[int]) -> torch.fx.GraphModule:
    graph = copy.deepcopy(traced.graph)
    *_, output = graph.nodes
    with graph.inserting_before(output):
        for at in places:
            output.replace_input_with(output.args[0][at], graph.call_method("detach", (output.args[0][at],)))
    return torch.fx.GraphModule(traced, graph)


def linked_outputs(traced: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """Those from which the graph computes more, as it does a loss from the logits."""
    *body, output = traced.graph.nodes
    return [
        node
        for node in body
        if node.op not in ("placeholder", "get_attr")
        and output in node.users
        and len(node.users) > 1
        and needs_gradient(node.meta.get("example_value"))
    ]


def in_pieces(traced: torch.fx.GraphModule, wrap: Callable[[torch.fx.GraphModule], Function]) -> Function:
    """A model may return its logits and the loss made from them. Autograd must still link the one to the other."""
    linked, count = linked_outputs(traced), 0
    piece_of: dict[Any, int] = {}
    for node in traced.graph.nodes:
        piece_of[node] = count
        count += node in linked
    if not count:
        return wrap(traced)
    whole = split_module(traced, traced, piece_of.__getitem__, keep_original_order=True)
    for name, part in list(whole.named_children()):
        if name.startswith("submod_") and isinstance(part, torch.fx.GraphModule):
            delattr(whole, name)
            vars(whole)[name] = _as_before(part, wrap)
    return whole.forward


def _as_before(part: torch.fx.GraphModule, wrap: Callable[[torch.fx.GraphModule], Function]) -> Function:
    """Pieces return a tuple, where `split_module` returns a lone value bare."""
    *_, output = part.graph.nodes
    if isinstance(output.args[0], (tuple, list)):
        return wrap(part)
    output.args = ((output.args[0],),)
    part.recompile()
    piece = wrap(part)
    return lambda *inputs: piece(*inputs)[0]
