"""Gives a traced graph its `with torch.autocast` blocks back.

Dynamo writes such a block as two calls. An error between them leaves autocast on, and Dynamo itself misreads them when
it compiles the graph. Either way autocast stays a level deeper, and never again empties its cache of cast weights.
"""

from __future__ import annotations

import copy
import re

from torch.fx import GraphModule

from ...core.patching import Function

_ENTER = re.compile(r"\w+ = [\w.]*_enter_autocast(\(.*?\))")
_EXIT = re.compile(r"\w+ = [\w.]*_exit_autocast\(")


def with_autocast_blocks(traced: GraphModule) -> Function:
    graph = copy.deepcopy(traced.graph)
    graph.on_generate_code(lambda _: _indented)
    return GraphModule(traced, graph).forward


def _indented(body: list[str]) -> list[str]:
    lines, indent = [], ""
    for line in "".join(body).splitlines(True):
        if entered := _ENTER.match(line):
            lines += [f"{indent}with torch.autocast{entered[1]}:\n", f"{indent}    pass\n"]
            indent += "    "
        elif _EXIT.match(line):
            indent = indent[4:]
        else:
            lines.append(indent + line)
    return lines
