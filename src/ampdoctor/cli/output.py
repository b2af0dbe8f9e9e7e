"""What every command does with its record: show it, and write the files that were asked for."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ampdoctor.errors import BadInput

if TYPE_CHECKING:
    from ampdoctor.record.run import Record

Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the record to this file.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as one offline page.")]
Source = Annotated[bool, typer.Option(help="Whether the page shows excerpts of your source.")]


def check_writable(*paths: Path | None, keep: list[str] | None = None) -> None:
    """Before any work is done. `keep` names inputs, which an output must not replace."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
            raise BadInput(f"Cannot write {path}. Give a file in a folder that exists and is writable.")
        if path.is_file() and any(os.path.isfile(word) and path.samefile(word) for word in keep or []):
            raise BadInput(f"{path} is also an input, and would be overwritten. Choose another name.")


@contextlib.contextmanager
def progress(folder: Path | None = None) -> Iterator[Callable[[str], None]]:
    """A status line on a terminal, and a log of it. It is drawn only between blocks, so it never disturbs a timing."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def show(text: str) -> None:
        if folder:
            with contextlib.suppress(OSError), (folder / "progress.log").open("a", errors="replace") as log:
                log.write(f"{time.monotonic() - began:7.1f} s  {text}\n")
        if live:
            live.update(Text(f"{text} ...", style="dim"), refresh=True)

    console, began = Console(stderr=True), time.monotonic()
    live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
    with live or contextlib.nullcontext():
        yield show


def deliver(
    record: Record, json: Path | None, html: Path | None = None, source: bool = True, folder: Path | None = None
) -> None:
    from ampdoctor.record.run import save
    from ampdoctor.report import terminal

    # The terminal may be gone and the disk full; neither may cost the other its copy.
    problems, saved = [], None
    for path in filter(None, [folder and folder / "record.json", json]):
        try:
            save(record, path)
            saved = path
        except BadInput as error:
            problems.append(error)
    terminal.show(record, terminal.console_for_report())
    if html is not None:
        from ampdoctor.report.html import write_page

        write_page(record, html, source)
    if saved and folder:
        print(f"\nSaved. Show it again with: {shlex.join(['ampdoctor', 'report', str(saved)])}")
    if problems and (json is None or saved == json):
        print(f"ampdoctor: {problems[0]}", file=sys.stderr)
    elif problems:
        raise problems[-1]
