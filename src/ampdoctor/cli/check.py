from pathlib import Path
from typing import Annotated

import typer

from ampdoctor.cli.output import Html, Json, check_writable, deliver, progress
from ampdoctor.cli.targets import Python, single


def check(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[COLLECT_ENV.txt]", help="Judge this pasted collect_env output, and run nothing."),
    ] = None,
    python: Python = None,
    json: Json = None,
    html: Html = None,
) -> None:
    """What is half precision worth on this machine and build, and what is known to be broken?"""
    from ampdoctor.process.target import interpreter
    from ampdoctor.workflows.check.collect_env import judge_paste
    from ampdoctor.workflows.check.survey import survey_machine

    check_writable(json, html, keep=[str(file)])
    with progress() as show:
        show("Checking")
        record = judge_paste(file) if file else survey_machine(interpreter(single(python)))
    deliver(record, json, html)
