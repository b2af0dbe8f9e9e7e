"""Moves a script from apex amp to `torch.amp`."""

import ast

from ampdoctor.edits.draft import Draft, Drafts, NoEdit, holds, names_in
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import SourceEdit

_KNOWN = {"initialize", "scale_loss", "master_params"}


def to_native(rewrite: Rewrite) -> SourceEdit:
    """Its first site is the model's call."""
    if len({file for file, _ in rewrite.sites}) > 1:
        raise NoEdit("apex is started in another file than the loop's")
    drafts, (file, line) = Drafts(), rewrite.sites[0]
    draft = drafts[file]
    uses = [node for node in ast.walk(draft.tree) if isinstance(node, ast.Attribute) and _is_amp(node.value)]
    if unknown := {use.attr for use in uses} - _KNOWN:
        raise NoEdit(f"it uses amp.{min(unknown)}")
    calls = {name: [call for call in draft.calls(name) if call.func in uses] for name in _KNOWN}
    if len(calls["scale_loss"]) != 1 or len(calls["scale_loss"][0].args) != 2:
        raise NoEdit("it does not scale exactly one loss for one optimizer")
    scaling = calls["scale_loss"][0]
    scaler = "amp_scaler" if "scaler" in names_in([draft.tree], ast.Store) else "scaler"
    _autocast_forward_pass(draft, line, scaling, rewrite.device)
    _scale_loss(draft, scaling, scaler)
    _step_through(draft, scaling, scaler)
    for call in calls["master_params"]:
        _unscale_before(draft, call, scaler)
    _take_apex_out(draft, calls["initialize"], f'{scaler} = {draft.torch("amp.GradScaler")}("{rewrite.device}")')
    return SourceEdit("torch.amp in place of apex", draft.hunks(), "precision")


def _is_amp(node: ast.expr) -> bool:
    return ast.unparse(node) in ("amp", "apex.amp")


def _autocast_forward_pass(draft: Draft, line: int, scaling: ast.Call, device: str) -> None:
    """From the model's call to the last statement that assigns the loss."""
    block = draft.block_of(draft.statement_of(scaling))
    earlier = [each for each in block if each.lineno < scaling.lineno]
    first = next((each for each in earlier if holds(each, line)), None)
    last = next((each for each in reversed(earlier) if names_in([each], ast.Store) & names_in(scaling.args[:1])), None)
    if first is None or last is None or last.lineno < first.lineno:
        raise NoEdit("the model's call, the loss and amp.scale_loss are not in one block")
    indent = draft.indent_of(first)
    unit = "\t" if "\t" in indent else "    "
    opening = f'with {draft.torch("autocast")}("{device}", {draft.torch("float16")}):\n{indent}'
    for statement in earlier[earlier.index(first) : earlier.index(last) + 1]:
        text = draft.text(statement).replace("\n", f"\n{unit}")
        draft.replace(statement, f"{opening if statement is first else ''}{unit}{text}")


def _scale_loss(draft: Draft, scaling: ast.Call, scaler: str) -> None:
    statement = draft.statement_of(scaling)
    scaled = statement.items[0].optional_vars if isinstance(statement, ast.With) else None
    body = statement.body if isinstance(statement, ast.With) else []
    if scaled is None or len(body) != 1 or not draft.text(body[0]).startswith(f"{draft.text(scaled)}.backward("):
        raise NoEdit("its amp.scale_loss block holds more than the backward pass")
    rest = draft.text(body[0]).removeprefix(draft.text(scaled))
    draft.replace(statement, f"{scaler}.scale({draft.text(scaling.args[0])}){rest}")


def _step_through(draft: Draft, scaling: ast.Call, scaler: str) -> None:
    optimizer, statement = draft.text(scaling.args[1]), draft.statement_of(scaling)
    later = [each for each in draft.block_of(statement) if each.lineno > statement.lineno]
    steps = [call for call in draft.calls("step") if draft.text(call) == f"{optimizer}.step()"]
    if len(steps) != 1 or not any(holds(each, steps[0].lineno) for each in later):
        raise NoEdit("the optimizer's step does not follow amp.scale_loss in its block")
    # apex unscales as its block ends, and a GradScaler only when it is told to.
    between = [each for each in later if each.lineno <= steps[0].lineno]
    for call in draft.calls("clip_grad_norm_", "clip_grad_value_"):
        if any(holds(each, call.lineno) for each in between) and "master_params" not in draft.text(call):
            _unscale(draft, call, scaler, optimizer)
    indent = draft.indent_of(draft.statement_of(steps[0]))
    draft.replace(steps[0], f"{scaler}.step({optimizer})\n{indent}{scaler}.update()")


def _unscale_before(draft: Draft, call: ast.Call, scaler: str) -> None:
    optimizer = draft.text(call.args[0])
    _unscale(draft, call, scaler, optimizer)
    draft.replace(call, f'[weight for group in {optimizer}.param_groups for weight in group["params"]]')


def _unscale(draft: Draft, call: ast.Call, scaler: str, optimizer: str) -> None:
    statement = draft.statement_of(call)
    draft.insert_before(statement, f"{scaler}.unscale_({optimizer})\n{draft.indent_of(statement)}")


def _take_apex_out(draft: Draft, initialisations: list[ast.Call], making_scaler: str) -> None:
    for call in initialisations:
        statement = draft.statement_of(call)
        given = ", ".join(map(ast.unparse, call.args[:2]))
        if not isinstance(statement, ast.Assign) or ast.unparse(statement.targets[0]).strip("()") != given:
            raise NoEdit("amp.initialize gives its results other names than its arguments have")
        if statement in draft.tree.body and making_scaler:
            draft.replace(statement, making_scaler)
            making_scaler = ""
        else:
            _remove(draft, statement)
    for node in ast.walk(draft.tree):
        if isinstance(node, ast.ImportFrom) and ast.unparse(node) == "from apex import amp":
            _remove(draft, node)
    if making_scaler:
        holder = next(each for each in draft.tree.body if holds(each, initialisations[0].lineno))
        if getattr(holder, "decorator_list", None):
            raise NoEdit("apex is started in a decorated function")
        draft.insert_before(holder, f"{making_scaler}\n\n\n")


def _remove(draft: Draft, statement: ast.stmt) -> None:
    draft.delete(statement) if len(draft.block_of(statement)) > 1 else draft.replace(statement, "pass")
