import os
from pathlib import Path
from typing import Annotated

import typer

from ampdoctor.cli.targets import Python, single
from ampdoctor.errors import BadInput


def watch(
    context: typer.Context,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where to save a failed step. [default: ampdoctor-watch, or a free name]"),
    ] = None,
    python: Python = None,
) -> None:
    """Run the real job unchanged, and explain its first NaN, infinity or collapse of the loss scale."""
    from ampdoctor.probe.wire import WatchPlan
    from ampdoctor.process.attaching import warn_unless_attached
    from ampdoctor.process.real_job import become
    from ampdoctor.process.target import target_of
    from ampdoctor.process.workspace import free_name

    target, folder = target_of(context.obj, single(python)), (output or free_name("ampdoctor-watch", "")).absolute()
    if target.sources:
        raise BadInput("watch runs scripts. Export the notebook to a .py file first.")
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise BadInput(f"Cannot write to {folder}. Give --output a folder that is writable.")
    become(target, WatchPlan(str(folder), warn_unless_attached("watch") if target.is_wrapped else None), {})
