"""Edits that cure wrong numbers."""

import ast

from ampdoctor.edits.draft import Draft, Drafts, NoEdit, holds
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import SourceEdit


def keep_lines_in_fp32(rewrite: Rewrite) -> SourceEdit:
    drafts, done = Drafts(), set()
    for (file, line), variables in zip(rewrite.sites, rewrite.variables, strict=True):
        draft = drafts[file]
        statement = max(
            (node for node in ast.walk(draft.tree) if isinstance(node, ast.stmt) and holds(node, line)),
            key=lambda node: (node.lineno, node.col_offset),
        )
        indent = draft.indent_of(statement)
        if (
            hasattr(statement, "body")
            or statement.col_offset != len(indent)
            or any(isinstance(node, ast.Lambda) for node in ast.walk(statement))
        ):
            raise NoEdit("the line is no plain statement")
        if statement not in done:
            done.add(statement)
            unit = "\t" if "\t" in indent else "    "
            draft.insert_before(
                statement, f'with {draft.torch("autocast")}("{rewrite.device}", enabled=False):\n{indent}{unit}'
            )
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in variables:
                    draft.replace(node, f"{node.id}.float()")
    return SourceEdit("that part in fp32", drafts.hunks("the lines were not found"), "precision")


def unscale_first(rewrite: Rewrite) -> SourceEdit:
    """Its sites are the line that edits the gradients, and then its callers."""
    drafts = Drafts()
    for file, line in rewrite.sites:
        draft = drafts[file]
        for step in (
            call for call in draft.calls("step") if len(call.args) == 1 and isinstance(call.func, ast.Attribute)
        ):
            block = draft.block_of(draft.statement_of(step))
            editing = next((each for each in block if holds(each, line) and each.lineno < step.lineno), None)
            if editing is not None and not holds(editing, step.lineno):
                unscale = f"{draft.text(step.func).removesuffix('step')}unscale_({draft.text(step.args[0])})"
                draft.insert_before(editing, f"{unscale}\n{draft.indent_of(editing)}")
                return SourceEdit(unscale, draft.hunks(), "precision")
    raise NoEdit("that line and the scaler's step are not in one block")


def step_through_scaler(rewrite: Rewrite) -> SourceEdit:
    draft, scaler, call, optimizer = _beside_scaler(rewrite, "step")
    statement = draft.statement_of(call)
    if not isinstance(statement, ast.Expr) or statement.value is not call or call.args or call.keywords:
        raise NoEdit("the step is no plain statement")
    indent, step = draft.indent_of(statement), f"{scaler}.step({draft.text(optimizer)})"
    between = f"\n{indent}" if statement.col_offset == len(indent) else "; "
    draft.replace(call, f"{step}{between}{scaler}.update()")
    return SourceEdit(step, draft.hunks(), "precision")


def scale_the_loss(rewrite: Rewrite) -> SourceEdit:
    draft, scaler, _, loss = _beside_scaler(rewrite, "backward")
    scaled = f"{scaler}.scale({draft.text(loss)})"
    draft.replace(loss, scaled)
    return SourceEdit(scaled, draft.hunks(), "precision")


def _beside_scaler(rewrite: Rewrite, method: str) -> tuple[Draft, str, ast.Call, ast.expr]:
    """The name of the file's GradScaler, the line's call of this method, and the object that it is called on."""
    [(file, line)] = rewrite.sites
    draft = Drafts()[file]
    scalers = {draft.text(call.func.value) for call in draft.calls("scale") if isinstance(call.func, ast.Attribute)}
    calls = [call for call in draft.calls(method) if holds(call, line)]
    if len(scalers) != 1 or len(calls) != 1 or not isinstance(calls[0].func, ast.Attribute):
        raise NoEdit(f"the file has no single GradScaler, or the line no single {method}()")
    return draft, scalers.pop(), calls[0], calls[0].func.value
