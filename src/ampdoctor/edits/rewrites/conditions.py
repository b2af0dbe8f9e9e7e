"""Takes a tensor out of an `if`, whose test makes the host wait for the device."""

import ast

from ampdoctor.edits.draft import Draft, Drafts, callee, holds, names_in, operands
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import SourceEdit

_REDUCTIONS = ("any", "all", "max", "min", "amax", "amin", "sum", "mean", "norm")
_CLAMPS = ("clamp", "clamp_", "clip")


def remove(rewrite: Rewrite) -> SourceEdit:
    drafts, clamps = Drafts(), False
    for file, line in rewrite.sites:
        draft = drafts[file]
        for branch in (node for node in ast.walk(draft.tree) if isinstance(node, ast.If) and holds(node.test, line)):
            if _clamp_always(draft, branch):
                clamps = True
            else:
                _choose_on_device(draft, branch)
    summary = "clamping without first looking for infinities" if clamps else "torch.where in place of a condition"
    return SourceEdit(summary, drafts.hunks("the condition guards more than an assignment"), "same")


def _clamp_always(draft: Draft, branch: ast.If) -> bool:
    """A clamp near the dtype's limit leaves a tensor of ordinary values as it is."""
    terms = _terms(branch.test)
    looks = {term: name for term in terms for part in ast.walk(term) if (name := _searched_for_infinity(part))}
    *limits, last = branch.body
    value = getattr(last, "value", None)
    if branch.orelse or len(looks) != 1 or not isinstance(value, ast.Call) or callee(value) not in _CLAMPS:
        return False
    if ast.unparse(operands(value)[0]) not in looks.values() or not all(
        isinstance(each, ast.Assign) for each in limits
    ):
        return False
    if rest := [term for term in terms if term not in looks]:
        texts = (draft.operand(term) if isinstance(term, ast.BoolOp) else draft.text(term) for term in rest)
        draft.replace(branch.test, " and ".join(texts))
    elif draft.text(branch).startswith("if"):
        draft.replace(branch, f"\n{draft.indent_of(branch)}".join(map(draft.text, branch.body)))
    else:
        return False
    return True


def _terms(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def _searched_for_infinity(node: ast.AST) -> str | None:
    inner = operands(node)[0] if isinstance(node, ast.Call) and callee(node) == "any" and operands(node) else None
    return ast.unparse(operands(inner)[0]) if isinstance(inner, ast.Call) and callee(inner) == "isinf" else None


def _choose_on_device(draft: Draft, branch: ast.If) -> None:
    """Both sides are then computed, so they may call only a tensor's own methods and torch's functions."""
    match branch:
        case ast.If(test, [ast.Assign([ast.Name(name)], value)], []) if name in names_in([value]):
            calls = [part for part in ast.walk(value) if isinstance(part, ast.Call)]
            is_pure = all(
                names_in([call.func]) <= {name, "torch"} and not str(callee(call)).endswith("_") for call in calls
            )
            is_tensor = not isinstance(test, (ast.BoolOp, ast.UnaryOp)) and any(
                callee(part) in _REDUCTIONS for part in ast.walk(test)
            )
            if (
                is_pure
                and is_tensor
                and "item" not in map(callee, ast.walk(test))
                and draft.text(branch).startswith("if")
            ):
                draft.replace(
                    branch, f"{name} = {draft.torch('where')}({draft.text(test)}, {draft.text(value)}, {name})"
                )
