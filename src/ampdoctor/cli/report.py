from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ampdoctor.cli.output import Html, Source, check_writable


class Format(StrEnum):
    terminal = "terminal"
    markdown = "markdown"


def report(
    record: Annotated[Path | None, typer.Argument(help="A saved record. [default: the latest run]")] = None,
    format: Annotated[
        Format, typer.Option(help="markdown gives a post for a forum or a bug tracker.")
    ] = Format.terminal,
    html: Html = None,
    source: Source = True,
) -> None:
    """Render a saved run again."""
    from ampdoctor.process.workspace import latest_record
    from ampdoctor.record.run import load
    from ampdoctor.report import markdown, terminal

    path = record or latest_record()
    check_writable(html, keep=[str(path)])
    loaded = load(path / "record.json" if path.is_dir() else path)
    if format is Format.markdown:
        print(markdown.render(loaded), end="")
    else:
        terminal.show(loaded, terminal.console_for_report())
    if html is not None:
        from ampdoctor.report.html import write_page

        write_page(loaded, html, source)
