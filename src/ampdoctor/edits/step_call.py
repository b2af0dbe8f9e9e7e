"""Decides whether the step's call of its model can be given to a function that is defined before the loop."""

import ast


def can_redirect(source: bytes, line: int, variable: str, new_names: list[str]) -> bool:
    """Not where the loop makes other models, as in cross-validation: the function would go on calling the first."""
    nodes = list(ast.walk(ast.parse(source)))

    def around_line(*kinds: type[ast.stmt]) -> list[ast.stmt]:
        return [node for node in nodes if isinstance(node, kinds) and node.lineno <= line <= (node.end_lineno or 0)]

    loops, scopes = around_line(ast.For, ast.While), around_line(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    if not loops or any(scope.lineno > loops[0].lineno for scope in scopes):
        return False
    uses = [node for node in ast.walk(loops[0]) if isinstance(node, ast.Name) and node.id == variable]
    is_rebound = any(not isinstance(use.ctx, ast.Load) for use in uses) or any(
        variable in node.names for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal))
    )
    return not (is_rebound or any(name.encode() in source for name in new_names))
