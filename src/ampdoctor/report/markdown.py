"""The report as a post for a forum or a bug tracker, without user names or home folders."""

import re
import shlex

from ampdoctor.record.run import Record
from ampdoctor.report.blocks import Item, Table, printable
from ampdoctor.report.document import blocks_of

_SPECIAL = re.compile(r"([\\`*_\[\]<>|#~$&@!])")
_HOME = re.compile(r"(?:[A-Za-z]:)?[/\\](?:home\w*|Users|users)[/\\]([^/\\\s]+)|/root\b")


def render(record: Record) -> str:
    names = set(_HOME.findall(" ".join([record.folder or "", record.log or "", *record.target]))) - {""}

    def text(value: str) -> str:
        if record.folder and len(record.folder) > 1:
            value = value.replace(f"{record.folder}/", "")
        value = _HOME.sub("~", value)
        # Of any other absolute path only the file's name is kept, since folders are often named after people.
        value = re.sub(r"(?<![\w:/~.])/(?:[^/\s]+/)+(?=[^/\s])", ".../", value)
        for name in names:
            value = re.sub(rf"(?<=[/\\]){re.escape(name)}\b", "user", value)
        return _SPECIAL.sub(r"\\\1", " ".join(printable(value).split()))

    parts = [f"**{text(record.verdict)}**"]
    for block in blocks_of(record):
        title = block.heading if isinstance(block, Item) else block.title
        if title:
            parts.append(f"### {text(title)}")
        if isinstance(block, Table):
            rule = ["---:" if index in block.numeric else "---" for index in range(len(block.header))]
            rows = [list(map(text, block.header)), rule, *([text(cell) for cell in row] for row in block.rows)]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        else:
            parts.append("\n".join(f"- {text(line)}" for line in block.lines))
    parts += ["### Environment", "\n".join(f"- {text(line)}" for line in environment_lines(record))]
    return "\n\n".join(parts) + "\n"


def environment_lines(record: Record) -> list[str]:
    profile, environment = record.main_profile(), record.environment
    device = (environment and environment.device) or (profile and profile.device)
    lines = [f"Device: {device.name or device.kind}"] if device else []
    if environment:
        driver = {"driver": environment.gpu.driver} if environment.gpu else {}
        lines.append(
            "Versions: " + ", ".join(f"{name} {value}" for name, value in (environment.versions | driver).items())
        )
        if on := [name for name, value in environment.settings.items() if value]:
            lines.append(f"Switched on: {', '.join(on)}")
        lines += [f"{name}={value}" for name, value in environment.variables.items()]
    # A script's arguments may hold tokens.
    script = [word for word in record.target if word.endswith(".py")] if record.script else record.target
    return [*lines, f"Made by ampdoctor {record.version}: {shlex.join([record.command, *script])}"]
