"""The report for a terminal. All text goes through `Text`, so none of it is read as markup."""

import os
import sys

from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from ampdoctor.record.run import Record
from ampdoctor.report.blocks import Item, Table, printable
from ampdoctor.report.document import blocks_of

_PIPED_WIDTH = 120
_DIFF_STYLES = {"@": "dim", "-": "red", "+": "green"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader such as `head` has seen enough. Rich would exit with 1, which means a failed gate."""
        self.quiet = True
        discard_output()


def discard_output() -> None:
    """Python flushes once more as it exits, which would fail on a closed pipe."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def console_for_report() -> Console:
    console = _Console(highlight=False, emoji=False)
    return console if console.is_terminal else _Console(highlight=False, emoji=False, width=_PIPED_WIDTH)


def show(record: Record, console: Console) -> None:
    console.print(_text(record.verdict, "bold"), soft_wrap=True)
    for block in blocks_of(record):
        console.print()
        if isinstance(block, Table):
            _print(console, block.title, [_table(block)], 2)
        elif isinstance(block, Item):
            lines = [_text(line, "green" if at == block.advice_at else "") for at, line in enumerate(block.lines)]
            _print(console, block.heading, list(lines), 3)
            for line in block.diff:
                console.print(_text(f"     {line}", _DIFF_STYLES[line[0]]), soft_wrap=True)
        else:
            _print(console, block.title, [_text(line) for line in block.lines], 2)


def _print(console: Console, title: str, parts: list[Text | RichTable], indent: int) -> None:
    if title:
        console.print(_text(title, "bold"))
    for part in parts:
        # Rendered line by line to drop the padding on the right, which spoils a pasted report.
        for segments in console.render_lines(Padding(part, (0, 0, 0, indent), expand=False), pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)


def _table(block: Table) -> RichTable:
    table = RichTable(box=None, pad_edge=False, header_style="dim", padding=(0, 1))
    for index, title in enumerate(block.header):
        numeric = index in block.numeric
        table.add_column(_text(title), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for row in block.rows:
        table.add_row(*map(_text, row))
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)
