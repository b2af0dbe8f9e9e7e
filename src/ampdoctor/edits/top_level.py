"""Adds imports, definitions and environment variables to the top level of a file."""

import libcst as cst
from libcst import matchers

_GAP = [cst.EmptyLine()] * 2


def with_definitions(module: cst.Module, at: int, definitions: list[str]) -> cst.Module:
    if not definitions:
        return module
    added = list(cst.parse_module("\n\n\n".join(code.strip() for code in definitions) + "\n").body)
    following = module.body[at]
    comments = [line for line in following.leading_lines if line.comment]
    added[0] = added[0].with_changes(leading_lines=_GAP if at else [])
    return _replacing(module, at, [*added, following.with_changes(leading_lines=[*_GAP, *comments])])


def with_torch_imported(original: cst.Module, edited: cst.Module) -> cst.Module:
    """No earlier than an edit needs it, since the script may set variables that torch reads as it is imported."""
    first = next(
        (
            at
            for at, each in enumerate(edited.body)
            if "torch." in edited.code_for_node(each) and not any(map(each.deep_equals, original.body))
        ),
        None,
    )
    if first is None or any(map(_imports_torch, edited.body[:first])):
        return edited
    return _replacing(edited, first, [cst.parse_statement("import torch"), edited.body[first]])


def beginning_with(module: cst.Module, variables: list[str]) -> cst.Module:
    """`variables` are statements on `os.environ`."""
    if not variables:
        return module
    at = int(module.get_docstring() is not None)
    while module.code_for_node(module.body[at]).lstrip().startswith("from __future__"):
        at += 1
    return _replacing(module, at, [*map(cst.parse_statement, ["import os", *variables]), module.body[at]])


def _replacing(module: cst.Module, at: int, statements: list[cst.BaseStatement]) -> cst.Module:
    return module.with_changes(body=[*module.body[:at], *statements, *module.body[at + 1 :]])


def _imports_torch(statement: cst.BaseStatement) -> bool:
    found = matchers.findall(statement, matchers.Import()) if isinstance(statement, cst.SimpleStatementLine) else ()
    aliases = [alias for each in found for alias in cst.ensure_type(each, cst.Import).names]
    return any(alias.evaluated_name.split(".")[0] == "torch" and not alias.asname for alias in aliases)
