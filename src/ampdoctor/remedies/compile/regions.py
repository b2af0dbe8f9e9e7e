"""Cuts a traced graph at its repeated blocks, so that blocks which compute the same share their compiled code."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from ...probe.core.patching import Function
from ...probe.torch.tracing.autocast_blocks import with_autocast_blocks

# Nothing is fused across a cut, and each costs the host a call. So blocks must be large, and spare much compiling.
_SMALLEST_BLOCK, _FEWEST_REPEATS, _SPARED_SHARE = 8, 3, 0.5


def by_regions(traced: GraphModule, compile_: Callable[[Function], Function]) -> Function | None:
    """None for a graph with too few repeats, or one that cannot be cut."""
    whole = GraphModule(traced, copy.deepcopy(traced.graph))
    region_of = _regions([node for node in whole.graph.nodes if node.op not in ("placeholder", "get_attr", "output")])
    if region_of is None:
        return None
    try:
        outer = split_module(whole, whole, region_of.__getitem__, keep_original_order=True)
    except (AssertionError, KeyError):  # an autocast that is left open, or a size that no input gives
        return None
    compiled: dict[Hashable, Function] = {}
    for name, part in list(outer.named_children()):
        if name.startswith("submod_") and isinstance(part, GraphModule):
            key = _computation(list(part.graph.nodes))
            if key not in compiled:
                compiled[key] = compile_(with_autocast_blocks(part))
            delattr(outer, name)
            vars(outer)[name] = compiled[key]
    return outer.forward


def _regions(nodes: list[Node]) -> dict[Node, int] | None:
    """By the outermost modules that repeat."""
    callers = {node: tuple(node.meta.get("nn_module_stack", ())) for node in nodes}
    for depth in range(1, max(map(len, callers.values()), default=0) + 1):
        runs = [list(run) for _, run in groupby(nodes, {node: callers[node][:depth] for node in nodes}.__getitem__)]
        keys = [_computation(run) if len(run) >= _SMALLEST_BLOCK else None for run in runs]
        repeats = {key: count for key, count in Counter(filter(None, keys)).items() if count >= _FEWEST_REPEATS}
        spared = sum(len(runs[keys.index(key)]) * (count - 1) for key, count in repeats.items())
        if spared >= _SPARED_SHARE * len(nodes):
            return _numbered(runs, [key in repeats for key in keys])
    return None


def _numbered(runs: list[list[Node]], is_block: list[bool]) -> dict[Node, int]:
    """The few operators between two blocks go with the first, and all that is not repeated stays together."""
    region_of: dict[Node, int] = {}
    region = 0
    for at, run in enumerate(runs):
        follows_block = at > 0 and is_block[at - 1]
        is_between = len(run) < _SMALLEST_BLOCK and any(is_block[at + 1 : at + 2])
        region += is_block[at] or (follows_block and not is_between)
        region_of.update(dict.fromkeys(run, region))
    return region_of


def _computation(nodes: Sequence[Node]) -> Hashable:
    """Equal for stretches that do the same to inputs of the same kind, whatever their names."""
    numbers: dict[Node, int] = {}

    def number(node: Node) -> tuple[str, int]:
        return "<node>", numbers.setdefault(node, len(numbers))

    steps = [
        (
            node.op,
            None if node.op == "placeholder" else node.target,
            repr(torch.fx.map_arg((node.args, dict(node.kwargs)), number)),
            number(node),
        )
        for node in nodes
    ]
    return tuple(steps), tuple(map(_kind, numbers))


def _kind(node: Node) -> str | None:
    value = node.meta.get("example_value")
    return f"{value.shape} {value.dtype} {value.requires_grad}" if isinstance(value, torch.Tensor) else None
