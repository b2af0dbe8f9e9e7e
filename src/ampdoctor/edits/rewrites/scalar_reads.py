"""Keeps a value on the device, and reads it only where the script uses it."""

import ast
import contextlib

from ampdoctor.edits.draft import Draft, Drafts, NoEdit, callee, operands
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import SourceEdit

_UNKNOWN = "the value is used at once, or is read in a library"


def defer(rewrite: Rewrite) -> SourceEdit:
    drafts = Drafts()
    for file, line in rewrite.sites:
        for read in drafts[file].calls("item", "float", line=line):
            with contextlib.suppress(NoEdit):
                _defer(drafts[file], read)
    return SourceEdit("values read only where they are used", drafts.hunks(_UNKNOWN), "same")


def _defer(draft: Draft, read: ast.Call) -> None:
    tensor = _tensor_of(read)
    statement = draft.statement_of(read)
    name = _collector(draft, statement, read)
    if tensor is None or name is None:
        raise NoEdit(_UNKNOWN)
    scope = draft.scope_of(statement)
    uses = [node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.id == name]
    is_shared = any(isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names for node in ast.walk(scope))
    if is_shared or any(draft.scope_of(use) is not scope for use in uses):
        raise NoEdit("other functions use the value")
    others = [use for use in uses if draft.statement_of(use) is not statement]
    loads = [use for use in others if isinstance(use.ctx, ast.Load)]
    starts = [draft.statement_of(use) for use in others if use not in loads]
    kept = f"{draft.operand(tensor)}.detach()"
    if isinstance(statement, ast.Assign) and not starts:
        later, kept = f"{name}.item()", f"{kept}.clone()"  # the script may go on to change the tensor in place
    elif isinstance(statement, ast.Expr) or isinstance(getattr(statement, "value", None), ast.List):
        if not starts or any(
            isinstance(draft.parent(use), (ast.Attribute, ast.Subscript, ast.Assign)) for use in loads
        ):
            raise NoEdit("the list is changed or shared elsewhere")
        later, kept = f"[value.item() for value in {name}]", f"{kept}.clone()"
    elif starts and isinstance(statement, ast.AugAssign):
        # Python adds in double precision, which a half-precision loss would not.
        later, kept = (f"int({name})", kept) if _is_count(statement, tensor) else (f"float({name})", f"{kept}.double()")
    else:
        raise NoEdit(_UNKNOWN)
    if not all(map(_is_fresh_start, starts)):
        raise NoEdit("the variable is also set to something else")
    for use in loads:
        is_in_string = any(isinstance(each, ast.JoinedStr) for each in draft.around(use))
        if draft.text(use) != name or (is_in_string and f"{name}=" in draft.text(draft.statement_of(use))):
            raise NoEdit("a formatted string shows the variable's name")
    draft.replace(read, kept)
    for use in loads:
        draft.replace(use, later)


def _tensor_of(read: ast.Call) -> ast.expr | None:
    is_read = isinstance(read.func, ast.Attribute if callee(read) == "item" else ast.Name)
    return operands(read)[0] if is_read and len(operands(read)) == 1 else None


def _collector(draft: Draft, statement: ast.stmt, read: ast.Call) -> str | None:
    """The variable that the value is assigned, added or appended to."""
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), ast.Add(), ast.List([value])):
            return name if value is read else None
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value])):
            return name if value is read else None
        case ast.AugAssign(ast.Name(name), ast.Add()):
            between = list(draft.around(read))
            return name if all(isinstance(each, ast.BinOp) for each in between[: between.index(statement)]) else None
    return None


def _is_count(statement: ast.AugAssign, tensor: ast.expr) -> bool:
    parts = list(ast.walk(tensor))
    compares = any(isinstance(part, ast.Compare) or callee(part) == "eq" for part in parts)
    is_whole = not any(callee(part) in ("float", "mean", "type", "to") or isinstance(part, ast.BinOp) for part in parts)
    return compares and is_whole and callee(tensor) == "sum" and isinstance(statement.value, ast.Call)


def _is_fresh_start(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Assign) else None
    parts = value.elts if isinstance(value, ast.Tuple) else [value]
    return all(part is not None and ast.unparse(part) in ("0", "0.0", "[]") for part in parts)
