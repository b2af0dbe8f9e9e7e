"""One of the user's files while an edit of it is drafted. Whatever is not replaced stays as it was written."""

import ast
from collections.abc import Iterable, Iterator

from ampdoctor.edits.hunks import encoding_of, hunks_between, lines_of
from ampdoctor.errors import BadInput
from ampdoctor.notebooks import source_of
from ampdoctor.record.setting import Hunk

Code = ast.expr | ast.stmt
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)


class NoEdit(Exception):
    """The code has another form than the rewrite knows. The message says how, and ends a sentence."""


class Draft:
    def __init__(self, file: str) -> None:
        try:
            self._source = source_of(file)
            self.tree = ast.parse(self._source)
        except (BadInput, OSError, SyntaxError, ValueError):
            raise NoEdit("its source cannot be read") from None
        self.file = file
        self._lines = lines_of(self._source)
        self._newline = "\r\n" if self._lines and self._lines[0].endswith("\r\n") else "\n"
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self._changes: dict[tuple[int, int], str] = {}  # by the span of characters
        self._definitions: dict[str, None] = {}
        self._needs_torch = False

    def parent(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Innermost first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next(each for each in self.around(node) if isinstance(each, _SCOPES))

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *self.around(node)) if isinstance(each, ast.stmt))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self.parent(statement)))
        return next(block for block in fields if isinstance(block, list) and statement in block)

    def calls(self, *names: str, line: int | None = None) -> list[ast.Call]:
        """Of functions or methods with these names, or with any."""
        found = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return [call for call in found if (not names or callee(call) in names) and (line is None or holds(call, line))]

    def text(self, node: Code) -> str:
        start, end = self._span(node)
        return "".join(self._lines)[start:end].replace("\r\n", "\n")

    def operand(self, node: ast.expr) -> str:
        return self.text(node) if isinstance(node, _ATOMS) else f"({self.text(node)})"

    def indent_of(self, statement: ast.stmt) -> str:
        line = self._lines[statement.lineno - 1]
        return line[: len(line) - len(line.lstrip())]

    def torch(self, path: str) -> str:
        """The file's own name for something of torch's, such as "nn.functional.linear"."""
        whole, best = f"torch.{path}", None
        for node in self.tree.body:
            for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if whole.startswith(f"{name}."):
                    best = min(best or whole, (alias.asname or alias.name) + whole[len(name) :], key=len)
        self._needs_torch = self._needs_torch or best is None
        return best or whole

    def replace(self, node: Code, text: str) -> None:
        self._changes[self._span(node)] = text

    def insert_before(self, statement: ast.stmt, text: str) -> None:
        start = self._span(statement)[0]
        self._changes[start, start] = text

    def delete(self, statement: ast.stmt) -> None:
        first, last = statement.lineno, statement.end_lineno or statement.lineno
        block = self.block_of(statement)
        if any(other is not statement and (holds(other, first) or holds(other, last)) for other in block):
            raise NoEdit("several statements share a line")
        self._changes[self._offset(first, 0), self._offset(last + 1, 0)] = ""

    def set_keyword(self, call: ast.Call, name: str, value: str) -> None:
        given: list[ast.expr] = [*call.args, *(each.value for each in call.keywords)]
        if present := keyword(call, name):
            self.replace(present, value)
        else:
            end = self._span(call)[1] - 1
            is_open = not given or "".join(self._lines)[:end].rstrip().endswith(",")
            self._changes[end, end] = f"{'' if is_open else ', '}{name}={value}"

    def define(self, code: str) -> None:
        """A function or class, before the first statement that is edited."""
        self._definitions[code.strip()] = None

    def hunks(self) -> list[Hunk]:
        text, changes = "".join(self._lines), dict(self._changes)
        added = ["import torch"] * self._needs_torch + list(self._definitions)
        if added and changes:
            first = min(start for start, _ in changes)
            top = next(each for each in self.tree.body if self._span(each)[1] >= first)
            line = min(each.lineno for each in (top, *getattr(top, "decorator_list", ())))
            while line > 1 and self._lines[line - 2].startswith("#") and line > 3:
                line -= 1
            at = self._offset(line, 0)
            changes[at, at] = "".join(f"{code}\n\n\n" for code in added) + changes.get((at, at), "")
        limit = len(text)
        for (start, end), new in sorted(changes.items(), reverse=True):
            if end > limit:
                raise NoEdit("two of its changes overlap")
            text, limit = text[:start] + new.replace("\n", self._newline) + text[end:], start
        return hunks_between(self.file, self._source, text.encode(encoding_of(self._source)))

    def _span(self, node: Code) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        """`ast` counts columns in bytes of UTF-8."""
        within = len(self._lines[line - 1].encode()[:column].decode()) if column else 0
        return sum(map(len, self._lines[: line - 1])) + within


class Drafts(dict[str, Draft]):
    def __missing__(self, file: str) -> Draft:
        return self.setdefault(file, Draft(file))

    def hunks(self, otherwise: str) -> list[Hunk]:
        if hunks := [hunk for draft in self.values() for hunk in draft.hunks()]:
            return hunks
        raise NoEdit(otherwise)


def holds(node: Code, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def callee(node: ast.AST) -> str | None:
    """The last part of the name that a call calls."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)


def keyword(call: ast.Call, *names: str) -> ast.expr | None:
    return next((each.value for each in call.keywords if each.arg in names), None)


def operands(call: ast.Call) -> list[ast.expr]:
    """The same for `torch.f(a, b)` and `a.f(b)`."""
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    is_module = owner is None or ast.unparse(owner).rpartition(".")[2] in ("torch", "th", "F", "functional")
    return list(call.args) if owner is None or is_module else [owner, *call.args]


def names_in(nodes: Iterable[ast.AST], kind: type[ast.expr_context] = ast.Load) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, kind)}


def is_literal(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or (isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch")
