"""The edits that a patch will make, and the one pass that makes them while the recorded line numbers still hold."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.metadata import MetadataWrapper, PositionProvider

from ampdoctor.edits import top_level
from ampdoctor.edits.arguments import with_keywords


@dataclass
class Plan:
    variables: list[str] = field(default_factory=list)  # statements on `os.environ`
    definitions: dict[str, str] = field(default_factory=dict)  # by name
    before_loop: list[tuple[str | None, str]] = field(default_factory=list)  # each with its remedy
    around_loop: list[str] = field(default_factory=list)
    contexts: list[tuple[cst.SimpleStatementLine, str]] = field(default_factory=list)
    keywords: list[tuple[cst.Call, dict[str, str]]] = field(default_factory=list)
    callees: dict[cst.Call, str] = field(default_factory=dict)
    widened: set[cst.Call] = field(default_factory=set)
    remedies: set[str] = field(default_factory=set)


def holds(source: MetadataWrapper, node: cst.CSTNode, line: int) -> bool:
    span = source.resolve(PositionProvider)[node]
    return span.start.line <= line <= span.end.line


def carried_out(
    plan: Plan, source: MetadataWrapper, line: int, loop_line: int, covered: Collection[str | None]
) -> bytes:
    """The step begins on `line`, which its loop reaches from `loop_line`. `covered` remedies need no edit."""
    before = [text for remedy, text in plan.before_loop if remedy not in covered]
    edited = source.module.visit(_Pass(plan, source, line, loop_line, before))
    lines = [line, loop_line, *(source.resolve(PositionProvider)[node].start.line for node, _ in plan.contexts)]
    first = next((at for at, each in enumerate(source.module.body) if any(holds(source, each, n) for n in lines)), 0)
    defined = top_level.with_definitions(edited, first, list(plan.definitions.values()))
    return top_level.beginning_with(top_level.with_torch_imported(source.module, defined), plan.variables).bytes


class _Pass(cst.CSTTransformer):
    def __init__(self, plan: Plan, source: MetadataWrapper, line: int, loop_line: int, before_loop: list[str]) -> None:
        super().__init__()
        self._plan, self._source, self._line, self._before_loop = plan, source, line, before_loop
        self._loop_line, self._depth = loop_line, 0

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        plan, call = self._plan, updated_node
        for keywords in (keywords for node, keywords in plan.keywords if node is original_node):
            call = with_keywords(call, keywords)
        if callee := plan.callees.get(original_node):
            call = call.with_changes(func=cst.Name(callee))
        return cst.Call(cst.Attribute(call, cst.Name("float"))) if original_node in plan.widened else call

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._depth += isinstance(node, (cst.For, cst.While))
        return super().on_visit(node)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        result: Any = super().on_leave(original_node, updated_node)
        self._depth -= isinstance(original_node, (cst.For, cst.While))
        if contexts := [context for node, context in self._plan.contexts if node is original_node]:
            result = _inside(list(dict.fromkeys(contexts)), result)
        is_statement = matchers.matches(
            original_node, matchers.For() | matchers.While() | matchers.SimpleStatementLine()
        )
        if self._depth or not is_statement:
            return result
        for context in self._plan.around_loop if holds(self._source, original_node, self._line) else ():
            result = _inside([context], result)
        before = self._before_loop if holds(self._source, original_node, self._loop_line) else []
        return cst.FlattenSentinel([*chain.from_iterable(cst.parse_module(each).body for each in before), result])


def _inside(contexts: list[str], statement: Any) -> cst.With:
    block = cst.IndentedBlock([statement.with_changes(leading_lines=[])])
    items = [cst.WithItem(cst.parse_expression(context)) for context in contexts]
    return cst.With(items, block, leading_lines=statement.leading_lines)
