"""The rules' and remedies' pages, made from their own files. Run it with the docs folder to write them."""

import dataclasses
import sys
from pathlib import Path

from ampdoctor.remedies import catalog
from ampdoctor.rules import RULES
from ampdoctor.rules.rule import Rule

_GENERATED = "<!-- Written by `make docs` from {}. -->\n\n"
_REMEDIES_HEAD = """\
# Remedies

A remedy acts from outside the script. It checks its preconditions for as long as the job runs. Where they fail it steps
aside: that call, update or batch runs as written, and `apply` says so once. A remedy whose scope is the source is only
measured, to prove a finding. [Recipes](recipes.md) covers precisions and what every recipe keeps.
"""


def summary(rule: Rule) -> str:
    return rule.manual.partition("\n")[0]


def page(rule: Rule) -> str:
    code = (("Before", rule.before), ("After", rule.after))
    examples = "".join(f"\n{title}:\n\n```python\n{text.strip()}\n```\n" for title, text in code)
    superseded = f"\nWhere it is the cause, {' and '.join(rule.supersedes)} would only repeat it.\n" * bool(
        rule.supersedes
    )
    return f"# {rule.name}\n\n{rule.manual}{superseded}{examples}"


def pages() -> dict[str, str]:
    """By path under the docs folder."""
    found = {f"rules/{name}.md": _GENERATED.format(_file_of(rule)) + page(rule) for name, rule in RULES.items()}
    found["rules/README.md"] = (
        _GENERATED.format("rules/")
        + "# Rules\n\nA finding is listed when it costs 5% of the step or makes your numbers wrong. Wrong numbers "
        "and crashes "
        "come first, then cost.\nThe rules run in the order below, and each sees only the operators that no "
        "earlier one "
        "has explained, so a root cause wins over its symptoms.\n\n| Rule | Kind | Fires when |\n|---|---|---|\n"
        + "".join(f"| [{name}]({name}.md) | {rule.kind} | {summary(rule)} |\n" for name, rule in RULES.items())
    )
    found["remedies.md"] = _GENERATED.format("remedies/") + _REMEDIES_HEAD + "".join(map(_remedy, catalog()))
    return found


def _file_of(rule: Rule) -> str:
    return rule.check.__module__.removeprefix("ampdoctor.").replace(".", "/") + ".py"


def _remedy(name: str) -> str:
    spec = catalog()[name]
    allowing = f", and is tried only under `--allow {spec.allowance}`" if spec.allowance else ""
    lines = [
        f"**Applies:** {spec.applies}",
        f"**Scope:** {spec.scope.value}",
        f"**Numbers:** {spec.fidelity.value}{allowing}. {spec.numbers}",
        f"**Steps aside:** {spec.steps_aside}",
        *(f"**Option** `{each.name}`: {_type_name(each.type)}" for each in dataclasses.fields(spec.options)),
    ]
    return f"\n## {name}\n\n{spec.does}\n\n" + "".join(f"- {line}\n" for line in lines)


def _type_name(annotation: object) -> str:
    name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    return name.removesuffix(" | None").removeprefix("Literal[").replace("']", "'").replace("'", "`")


if __name__ == "__main__":
    for relative, text in pages().items():
        path = Path(sys.argv[1], relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
