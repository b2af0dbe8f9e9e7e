"""Reads hand-written attention, one operation at a time: scores, scale, masks, softmax, dropout."""

import ast
import re
from dataclasses import dataclass, replace

from ampdoctor.edits.draft import Draft, NoEdit, callee, keyword, names_in, operands

_CASTS = ("float", "half", "bfloat16", "to", "type", "type_as", "contiguous")


@dataclass(frozen=True)
class Mask:
    """Added to the scores; or with `fill`, true where they are replaced."""

    tensor: ast.expr
    fill: ast.expr | None = None
    only_if: str | None = None


@dataclass(frozen=True)
class Scores:
    query: str
    key: str
    scale: str | None = None
    mask: Mask | None = None
    is_softmaxed: bool = False
    dropout: str | None = None


class Reader:
    def __init__(self, draft: Draft, dimensions: int) -> None:
        self.known: dict[str, Scores] = {}  # by the variable that holds them
        self._draft, self._dimensions = draft, dimensions

    def take(self, statement: ast.stmt, only_if: str | None = None) -> bool:
        """True when the statement does nothing but take the scores one step further."""
        match statement:
            case ast.Assign([ast.Name(name)], value):
                scores = self.scores(value)
            case ast.AugAssign(ast.Name(name), operator, value):
                scores = self.scores(ast.BinOp(ast.Name(name, ast.Load()), operator, value))
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "masked_fill_")) as value):
                scores = self.scores(value)
            case ast.If(test, [inner], []) if only_if is None and not names_in([test]) & self.known.keys():
                return bool(names_in([inner]) & self.known.keys()) and self.take(inner, self._draft.text(test))
            case _:
                return False
        if scores is not None and only_if is not None:
            scores = _conditional(self.known.get(name), scores, only_if)
        if scores is not None:
            self.known[name] = scores
        return scores is not None

    def scores(self, node: ast.expr) -> Scores | None:
        match node:
            case ast.Name(name):
                return self.known.get(name)
            case ast.BinOp(left, ast.Mult() | ast.Div() | ast.Add() as operator, right):
                if scores := self.scores(left):
                    return self._combined(scores, operator, right)
                scores = None if isinstance(operator, ast.Div) else self.scores(right)
                return scores and self._combined(scores, operator, left)
            case ast.Call() if (given := operands(node)) and callee(node) not in ("matmul", "bmm", "einsum"):
                scores = self.scores(given[0])
                if scores is None and node.args:  # a layer, such as self.dropout(weights)
                    given, scores = list(node.args), self.scores(node.args[0])
                return scores and self._called(scores, node, given[1:])
        return self._product(node)

    def result(self, node: ast.AST) -> tuple[Scores, ast.expr] | None:
        """The weights and the values, where this is their product."""
        pair = _factors(node, "...ij,...jd->...id")
        scores = self.scores(pair[0]) if pair else None
        return (scores, pair[1]) if pair and scores and scores.is_softmaxed else None

    def _product(self, node: ast.expr) -> Scores | None:
        text, last = self._draft.text, self._dimensions - 1
        if callee(node) == "einsum":
            pair = _factors(node, "...id,...jd->...ij")
            return Scores(text(pair[0]), text(pair[1])) if pair else None
        if (pair := _factors(node, "")) is None or self.scores(pair[0]):
            return None
        match pair[1]:
            case ast.Attribute(key, "mT"):
                return Scores(text(pair[0]), text(key))
            case ast.Call() as call if callee(call) == "transpose" and len(given := operands(call)) == 3:
                if {ast.unparse(each) for each in given[1:]} in ({"-1", "-2"}, {str(last), str(last - 1)}):
                    return Scores(text(pair[0]), text(given[0]))
        return Scores(text(pair[0]), f"{self._draft.operand(pair[1])}.mT")

    def _combined(self, scores: Scores, operator: ast.operator, other: ast.expr) -> Scores | None:
        if scores.is_softmaxed or (scores.mask and (isinstance(operator, ast.Add) or scores.mask.fill is None)):
            return None
        if isinstance(operator, ast.Add):
            return replace(scores, mask=Mask(other))
        if isinstance(operator, ast.Mult) and scores.scale is None:
            return replace(scores, scale=self._draft.text(other))
        sign = "*" if isinstance(operator, ast.Mult) else "/"
        return replace(
            scores, scale=f"{f'({scores.scale})' if scores.scale else 1} {sign} {self._draft.operand(other)}"
        )

    def _called(self, scores: Scores, call: ast.Call, rest: list[ast.expr]) -> Scores | None:
        name, text = callee(call) or "", self._draft.text
        if name in _CASTS:
            return scores
        if name in ("masked_fill", "masked_fill_") and len(rest) == 2 and not (scores.mask or scores.is_softmaxed):
            return replace(scores, mask=Mask(rest[0], rest[1]))
        if name == "softmax" and not scores.is_softmaxed:
            axis = keyword(call, "dim") or next(iter(rest), None)
            is_last = axis is None or ast.unparse(axis) in ("-1", str(self._dimensions - 1))
            return replace(scores, is_softmaxed=True) if is_last else None
        if "drop" not in name.lower() or not scores.is_softmaxed or scores.dropout:
            return None
        if chance := keyword(call, "p") or next(iter(rest), None):
            training = keyword(call, "training", "train") or next(iter(rest[1:]), None)
            return replace(scores, dropout=f"{text(chance)} if {text(training)} else 0.0" if training else text(chance))
        return replace(scores, dropout=f"{text(call.func)}.p if {text(call.func)}.training else 0.0")


def _conditional(before: Scores | None, after: Scores, test: str) -> Scores:
    if before and after.mask and replace(after, mask=None) == before:
        return replace(after, mask=replace(after.mask, only_if=test))
    if before and after.dropout and replace(after, dropout=None) == before:
        return replace(after, dropout=f"({after.dropout}) if {test} else 0.0")
    raise NoEdit("its steps depend on a condition")


def _factors(node: ast.AST, equation: str) -> tuple[ast.expr, ast.expr] | None:
    """Of a matrix product, or of an einsum that says what `equation` does."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return node.left, node.right
    given = operands(node) if isinstance(node, ast.Call) else []
    if callee(node) in ("matmul", "bmm") and len(given) == 2:
        return given[0], given[1]
    if callee(node) == "einsum" and len(given) == 3 and isinstance(given[0], ast.Constant):
        parts = re.fullmatch(r"(.*)(\w\w),\1(\w\w)->\1(\w\w)", str(given[0].value).replace(" ", ""))
        if parts and _pattern("".join(parts.groups()[1:])) == _pattern(re.sub(r"\W", "", equation)):
            return given[1], given[2]
    return None


def _pattern(letters: str) -> list[int]:
    return [letters.index(letter) for letter in letters]
