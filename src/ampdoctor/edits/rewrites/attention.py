"""Hand-written attention as one call of scaled_dot_product_attention."""

import ast
import re

from ampdoctor.edits.draft import Draft, Drafts, NoEdit, callee, holds, keyword, names_in
from ampdoctor.edits.rewrites.attention_steps import Mask, Reader, Scores
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import SourceEdit

_UNKNOWN = "the attention has steps other than scaling, one mask, softmax and dropout, or is in a library"
_MINUS_INFINITY = re.compile(r"""float\(['"]-inf['"]\)|-float\(['"]inf['"]\)|-(torch|math|np)\.inf""")
_LONGEST_LINE = 100


def fuse(rewrite: Rewrite) -> SourceEdit:
    drafts = Drafts()
    for file, line in rewrite.sites:
        draft = drafts[file]
        if calls := draft.calls(line=line):
            _fuse_at(draft, draft.statement_of(calls[0]), rewrite.dimensions or 4)
    return SourceEdit("scaled_dot_product_attention", drafts.hunks(_UNKNOWN))


def _fuse_at(draft: Draft, softmax: ast.stmt, dimensions: int) -> None:
    """The steps may begin at any statement up to the softmax's. The nearest one that leads to a result is taken."""
    block = draft.block_of(softmax)
    for start in range(block.index(softmax), -1, -1):
        reader, steps = Reader(draft, dimensions), list[ast.stmt]()
        for statement in block[start:]:
            products = [(node, found) for node in ast.walk(statement) if (found := reader.result(node))]
            if products and statement.lineno >= softmax.lineno and not hasattr(statement, "body"):
                product, (scores, values) = products[0]
                assert isinstance(product, ast.expr)
                _check_movable(draft, steps, product, set(reader.known))
                for step in steps:
                    draft.delete(step)
                draft.replace(product, _call(draft, scores, values, statement, dimensions))
                return
            if reader.take(statement):
                steps.append(statement)
            elif not steps or holds(statement, softmax.lineno):
                break
    raise NoEdit(_UNKNOWN)


def _check_movable(draft: Draft, steps: list[ast.stmt], product: ast.expr, variables: set[str]) -> None:
    last = draft.statement_of(product)
    block = draft.block_of(last)
    for step in steps:
        between = [each for each in block[block.index(step) : block.index(last)] if each not in steps]
        if names_in([step]) & names_in(between, ast.Store):
            raise NoEdit("its inputs change between its steps")
    inside = {node for part in (*steps, product) for node in ast.walk(part)}
    for name in variables:
        scope = ast.walk(draft.scope_of(last))
        uses = [node for node in scope if isinstance(node, ast.Name) and node.id == name and node not in inside]
        later = [node for node in uses if node.lineno >= steps[0].lineno]
        # In one statement, reading comes before assigning.
        first = min(
            later, key=lambda node: (draft.statement_of(node).lineno, isinstance(node.ctx, ast.Store)), default=None
        )
        if first is not None and isinstance(first.ctx, ast.Load):
            raise NoEdit(f"the script also uses the attention weights, `{name}`, which a fused kernel never makes")


def _call(draft: Draft, scores: Scores, values: ast.expr, statement: ast.stmt, dimensions: int) -> str:
    arguments = [scores.query, scores.key, draft.text(values)]
    if dimensions == 3:  # the fused kernels take four
        arguments = [f"{text if text.isidentifier() else f'({text})'}[None]" for text in arguments]
    arguments += [_mask_argument(draft, scores.mask, values)] if scores.mask else []
    arguments += [f"dropout_p={scores.dropout}"] if scores.dropout else []
    arguments.append(f"scale={scores.scale or 1.0}")
    function, indent = draft.torch("nn.functional.scaled_dot_product_attention"), draft.indent_of(statement)
    text = ", ".join(arguments)
    if len(indent + function + text) > _LONGEST_LINE:
        lines = [", ".join(arguments[:3]), *arguments[3:]]
        text = "".join(f"\n{indent}    {line}," for line in lines) + f"\n{indent}"
    return f"{function}({text}){'[0]' if dimensions == 3 else ''}"


def _mask_argument(draft: Draft, mask: Mask, values: ast.expr) -> str:
    dtype = f"{draft.operand(values)}.dtype"
    if mask.fill is None:
        text = f"{draft.operand(mask.tensor)}.to({dtype})"
    elif mask.only_if is None and _is_causal(draft, mask.tensor):
        return "is_causal=True"
    elif _MINUS_INFINITY.fullmatch(ast.unparse(mask.fill)):
        text = _negated(draft, mask.tensor)
    elif isinstance(mask.fill, ast.UnaryOp) and isinstance(mask.fill.operand, ast.Constant):
        # Under a finite value, a row that is wholly masked still has weights.
        text = f"{draft.torch('where')}({draft.text(mask.tensor)}, {draft.text(mask.fill)}, 0.0).to({dtype})"
    else:
        raise NoEdit("its mask fills the scores with a value that is no constant")
    return f"attn_mask={text} if {mask.only_if} else None" if mask.only_if else f"attn_mask={text}"


def _negated(draft: Draft, test: ast.expr) -> str:
    match test:
        case ast.Compare(left, [ast.Eq()], [right]):
            return f"{draft.operand(left)} != {draft.operand(right)}"
        case ast.UnaryOp(ast.Invert(), operand):
            return draft.text(operand)
    return f"~{draft.operand(test)}"


def _is_causal(draft: Draft, hidden: ast.expr) -> bool:
    """For the upper left square of a triangle of ones that the file makes once."""
    match hidden:
        case ast.Compare(tensor, [ast.Eq()], [ast.Constant(0)]) | ast.UnaryOp(ast.Invert(), tensor):
            wanted = ("tril", "0")
        case tensor:
            wanted = ("triu", "1")
    if isinstance(tensor, ast.Subscript):
        if not re.search(r"\[(:, |\.\.\., )*:(\w+), :\2\]$", ast.unparse(tensor)):
            return False
        tensor = tensor.value
    if not isinstance(tensor, ast.Attribute):
        return False
    made = [
        call.args[1]
        for call in draft.calls("register_buffer")
        if call.args[1:] and ast.unparse(call.args[0]) == repr(tensor.attr)
    ]
    made += [
        node.value
        for node in ast.walk(draft.tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(tensor)
    ]
    return len(made) == 1 and _triangle(made[0]) == wanted


def _triangle(node: ast.expr) -> tuple[str | None, str] | None:
    """Its kind and its diagonal."""
    while callee(node) in ("view", "reshape", "unsqueeze", "bool", "to"):
        assert isinstance(node, ast.Call)
        node = getattr(node.func, "value", node.func)
    if not isinstance(node, ast.Call) or not any(callee(part) == "ones" for part in ast.walk(node)):
        return None
    if any(isinstance(part, (ast.BinOp, ast.Compare)) for part in node.args) or "tri" in "".join(
        map(ast.unparse, node.args)
    ):
        return None
    diagonal = keyword(node, "diagonal") or next((each for each in node.args if isinstance(each, ast.Constant)), None)
    return callee(node), ast.unparse(diagonal) if diagonal else "0"
