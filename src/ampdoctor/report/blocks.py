"""The blocks that a report is made of. Their text is plain: each format escapes it in its own way."""

import re
from dataclasses import dataclass, field

from ampdoctor.record.results import Finding

# Escape sequences and direction overrides in a user's text must not reach a terminal or a page.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: set[int] = field(default_factory=set)  # columns that align right
    topic: str = ""


@dataclass
class Item:
    heading: str
    lines: list[str]
    advice_at: int  # the line that says what to do
    finding: Finding
    diff: list[str] = field(default_factory=list)  # the user's source, which not every format may show


@dataclass
class Paragraphs:
    title: str
    lines: list[str]


Block = Table | Item | Paragraphs


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)
