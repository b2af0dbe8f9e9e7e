from typing import Annotated

import typer

from ampdoctor.errors import BadInput


def explain(rule: Annotated[str | None, typer.Argument(help="Leave it out for the list of rules.")] = None) -> None:
    """Show a rule's manual."""
    from difflib import get_close_matches

    from rich.console import Console
    from rich.markdown import Markdown

    from ampdoctor.rules import RULES
    from ampdoctor.rules.manual import page, summary

    if rule is None:
        print("\n".join(f"{name:21}{summary(RULES[name])}" for name in sorted(RULES)))
    elif rule in RULES:
        Console().print(Markdown(page(RULES[rule])))
    else:
        hint = "".join(f"Did you mean {name}? " for name in get_close_matches(rule, RULES, 1))
        raise BadInput(f"There is no rule {rule!r}. {hint}`ampdoctor explain` lists them all.")
