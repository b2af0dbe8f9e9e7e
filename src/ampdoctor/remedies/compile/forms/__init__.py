"""Other forms of a graph's operators, which compute the same and give faster code on a GPU."""

from __future__ import annotations

import copy

from torch.fx import GraphModule

from .depthwise import choose_stride
from .flipping import flip_for_gradient
from .folding import with_folded_strides
from .pooling import pool_by_phases
from .relu import mask_from_input


def in_faster_forms(traced: GraphModule) -> GraphModule:
    graph = copy.deepcopy(traced.graph)
    for node in graph.nodes:
        if node.op == "call_function":
            for change in (choose_stride, flip_for_gradient, pool_by_phases, mask_from_input):
                change(node)
    return with_folded_strides(GraphModule(traced, graph))
