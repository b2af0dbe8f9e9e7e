"""The rules' and remedies' pages, made from their own files. Run it with the docs folder to write them."""

import sys
from pathlib import Path

from ampdoctor.remedies import catalog
from ampdoctor.rules import RULES
from ampdoctor.rules.evidence import Rule

_GENERATED = "<!-- Written by `make docs` from {}. -->\n\n"


def summary(rule: Rule) -> str:
    return rule.manual.partition("\n")[0]


def page(rule: Rule) -> str:
    return f"# {rule.name}\n\n{rule.manual}"


def pages() -> dict[str, str]:
    """By path under the docs folder."""
    found = {
        f"rules/{name}.md": _GENERATED.format(f"rules/{name.replace('-', '_')}.py") + page(rule)
        for name, rule in RULES.items()
    }
    found["rules/README.md"] = (
        _GENERATED.format("rules/")
        + "# Rules\n\nA finding is listed when it costs 5% of the step or makes your numbers wrong. Wrong numbers "
        "and crashes "
        "come first, then cost.\nThe rules run in the order below, and each sees only the operators that no "
        "earlier one "
        "has explained, so a root cause wins over its symptoms.\n\n| Rule | Fires when |\n|---|---|\n"
        + "".join(f"| [{name}]({name}.md) | {summary(rule)} |\n" for name, rule in RULES.items())
    )
    found["remedies.md"] = _GENERATED.format("probe/remedies/") + (
        "# Remedies\n\nEach acts from outside the script. Besides these, a setting has a precision and may "
        "set or unset "
        "environment variables.\n"
    )
    for name, about in catalog().items():
        options = "".join(f"\n- **Option** `{option}`: {kind}" for option, kind in about.options.items())
        found["remedies.md"] += (
            f"\n## {name}\n\n{about.does}\n\n- **Applies:** {about.applies}\n- **Numbers:** {about.numbers}{options}\n"
        )
    return found


if __name__ == "__main__":
    for relative, text in pages().items():
        path = Path(sys.argv[1], relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
