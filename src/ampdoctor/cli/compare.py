from pathlib import Path
from typing import Annotated

import typer

from ampdoctor.cli.output import Html, Json, check_writable, deliver


def compare(
    first: Annotated[Path, typer.Argument(metavar="A.json")],
    second: Annotated[Path, typer.Argument(metavar="B.json")],
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1 if B is clearly slower than A, by 10% or more.")
    ] = False,
    json: Json = None,
    html: Html = None,
) -> None:
    """Why do these two runs, machines or builds differ?"""
    from ampdoctor.record.run import load
    from ampdoctor.workflows.compare import compare_records
    from ampdoctor.workflows.gates import enforce_no_regression

    check_writable(json, html, keep=[str(first), str(second)])
    records = load(first), load(second)
    labels = (first.name, second.name) if first.name != second.name else (str(first), str(second))
    deliver(compare_records(*records, labels), json, html)
    if fail_on_regression:
        enforce_no_regression(*records)
