import gc
from pathlib import Path
from typing import Annotated

import typer

from ampdoctor.cli.output import Html, Json, Source, check_writable, deliver
from ampdoctor.errors import BadInput


def trace(
    profiles: Annotated[
        list[Path], typer.Argument(metavar="[BASELINE] HALF", help="Files, or folders with a file for each rank.")
    ],
    json: Json = None,
    html: Html = None,
    source: Source = True,
) -> None:
    """The same diagnosis from profiles that you already have. It needs no GPU and no torch."""
    # A trace makes millions of small objects and no cycles, so collecting only costs time.
    gc.disable()
    from ampdoctor.workflows.trace import diagnose_files

    if len(profiles) > 2:
        raise BadInput("Give one profile, or two: BASELINE HALF. For several ranks, give their folder.")
    check_writable(json, html, keep=list(map(str, profiles)))
    deliver(diagnose_files(profiles), json, html, source)
    gc.freeze()  # or Python collects once more as it exits
