import shlex
from pathlib import Path
from typing import Annotated

import typer

from ampdoctor import interrupts
from ampdoctor.cli.output import Html, Json, Source, check_writable, deliver, progress
from ampdoctor.cli.run import FOLLOWED, INTERRUPTED
from ampdoctor.cli.targets import Network, NoSandbox, Python, Timeout, single
from ampdoctor.errors import BadInput


def tune(
    context: typer.Context,
    budget: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="Time to spend, start-ups and twin runs aside.")
    ] = 300,
    recipe: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where to write the recipe. [default: ampdoctor.toml, or a free name like it]"
        ),
    ] = None,
    patch: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the plain edits as a unified diff.")
    ] = None,
    curve: Annotated[
        int, typer.Option(min=0, metavar="STEPS", help="Compare this many steps of the loss with fp32's.")
    ] = 0,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="CHANGE", help="Also try what alters results: fp8 or compression."),
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Take only settings whose tensors fit in this much, such as 24GB."),
    ] = None,
    python: Python = None,
    timeout: Timeout = 300,
    network: Network = False,
    no_sandbox: NoSandbox = False,
    json: Json = None,
    html: Html = None,
    source: Source = True,
) -> None:
    """Find the fastest setting that keeps your numbers, and write it as a recipe."""
    from ampdoctor.process.pool import Options
    from ampdoctor.process.target import target_of
    from ampdoctor.process.workspace import free_name, new_run_folder
    from ampdoctor.remedies import catalog
    from ampdoctor.tuning.memory_limit import megabytes
    from ampdoctor.workflows.tune import TuneOptions, tune_script

    allowances = sorted({spec.allowance for spec in catalog().values() if spec.allowance})
    if unknown := [word for word in allow or () if word not in allowances]:
        raise BadInput(f"--allow does not know {unknown[0]!r}. Choose from: {', '.join(allowances)}.")
    limit_mb = None if max_memory is None else megabytes(max_memory)
    target = target_of(context.obj, single(python))
    check_writable(recipe, patch, json, html, keep=context.obj)
    folder = new_run_folder(context.obj)
    interrupts.defer()
    with progress(folder) as show:
        wanted = TuneOptions(
            budget, recipe or free_name("ampdoctor", ".toml"), patch, curve, tuple(allow or ()), limit_mb
        )
        record = tune_script(
            target, folder, Options(timeout=timeout, progress=show, network=network, sandbox=not no_sandbox), wanted
        )
    if record is None:
        print(FOLLOWED)
        return
    deliver(record, json, html, source, folder)
    if record.recipe and record.recipe.path:
        chosen = ["--python", python[0]] if python else []
        print(f"Run the real job with: {shlex.join(['ampdoctor', 'apply', *chosen, record.recipe.path, *context.obj])}")
    if interrupts.was_asked():
        raise typer.Exit(INTERRUPTED)
