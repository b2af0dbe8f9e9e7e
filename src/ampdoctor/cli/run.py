from pathlib import Path
from typing import Annotated

import typer

from ampdoctor import interrupts
from ampdoctor.cli.output import Html, Json, Source, check_writable, deliver, progress
from ampdoctor.cli.targets import Network, NoSandbox, Python, Timeout

INTERRUPTED = 130
FOLLOWED = "This node has done its part. The report is on the node of rank 0."


def run(
    context: typer.Context,
    budget: Annotated[
        float | None,
        typer.Option(
            min=1,
            metavar="SECONDS",
            help="Time to spend, the script's start-up aside. [default: 30, more for slow steps]",
        ),
    ] = None,
    python: Python = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Compare the script without and with this variable. NAME= unsets it."),
    ] = None,
    prove: Annotated[bool, typer.Option(help="Whether to compare with fp32 in twin runs, and try each remedy.")] = True,
    fail_under: Annotated[
        float | None, typer.Option(min=0, metavar="RATIO", help="Exit with 1 unless half precision gains this much.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="RECORD", help="Exit with 1 if the step is slower than in this stored record."),
    ] = None,
    timeout: Timeout = 300,
    network: Network = False,
    no_sandbox: NoSandbox = False,
    json: Json = None,
    html: Html = None,
    source: Source = True,
) -> None:
    """Is half precision faster here, smaller and right? If not, why, where, and what cures it?

    Runs your unmodified script in every precision. With two --python, or with --env, it compares the two set-ups.
    """
    from ampdoctor.process.pool import Options, ProcessPool
    from ampdoctor.process.workspace import new_run_folder
    from ampdoctor.record.run import load
    from ampdoctor.workflows import gates
    from ampdoctor.workflows.alternatives import alternatives_of, compare_live
    from ampdoctor.workflows.run import diagnose

    targets = alternatives_of(context.obj, python or [], env or [])
    check_writable(json, html, keep=context.obj)
    stored = load(against) if against else None
    folder = new_run_folder(context.obj)
    interrupts.defer()
    with progress(folder) as show:
        options = Options(budget, timeout, prove, show, network, not no_sandbox, twin_runs=prove)
        if len(targets) == 1:
            with ProcessPool(targets[0][1], folder, options) as pool:
                record = gated = diagnose(pool)
        else:
            record, gated = compare_live(targets, folder, options) or (None, None)
    if record is None or gated is None:
        print(FOLLOWED)
        return
    deliver(record, json, html, source, folder)
    if interrupts.was_asked():
        raise typer.Exit(INTERRUPTED)
    gates.enforce(gated, fail_under, stored)
