from typing import Annotated

import typer

from ampdoctor.errors import BadInput


def explain(
    rule: Annotated[
        str | None, typer.Argument(help="Or a symptom: nan, oom or loss. Leave it out for all rules.")
    ] = None,
) -> None:
    """Show a rule's manual."""
    from difflib import get_close_matches

    from rich.console import Console
    from rich.markdown import Markdown

    from ampdoctor.rules import RULES
    from ampdoctor.rules.manual import page, summary

    if rule is None:
        print("\n".join(f"{name:21}{summary(RULES[name])}" for name in sorted(RULES)))
    elif named := [each for each in RULES.values() if rule.lower() in each.symptoms]:
        print(f"These rules explain {rule}. `ampdoctor run` tells which applies, and `ampdoctor explain RULE` more.\n")
        print("\n".join(f"{each.name:21}{summary(each)}" for each in named))
    elif rule in RULES:
        Console().print(Markdown(page(RULES[rule])))
    else:
        hint = "".join(f"Did you mean {name}? " for name in get_close_matches(rule, RULES, 1))
        raise BadInput(f"There is no rule {rule!r}. {hint}`ampdoctor explain` lists them all.")
