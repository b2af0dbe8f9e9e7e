from pathlib import Path
from typing import Annotated

import typer

from ampdoctor.cli.output import check_writable
from ampdoctor.cli.targets import Python, single


def repro(
    record: Annotated[Path, typer.Argument(metavar="RUN.json", help="A record, or a trace that has shapes.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="[default: repro.py, or a free name like it]")
    ] = None,
    run: Annotated[bool, typer.Option(help="Whether to run the script, and say if it reproduces.")] = True,
    python: Python = None,
) -> None:
    """Write the smallest standalone script that shows the slowdown."""
    from ampdoctor.process.target import interpreter
    from ampdoctor.process.workspace import free_name
    from ampdoctor.record.run import load, write_file
    from ampdoctor.text import text_of
    from ampdoctor.traces.source import Source
    from ampdoctor.workflows.repro import repro_of, try_out
    from ampdoctor.workflows.trace import diagnose_files

    path = output or free_name("repro", ".py")
    check_writable(path, keep=[str(record)])
    is_record = record.is_file() and '"format"' in text_of(Source(record).head()[:200])
    made = repro_of(load(record) if is_record else diagnose_files([record]))
    write_file(path, made.source.encode())
    print(f"Wrote {path}. It needs only torch, and holds none of your code or data.", flush=True)
    if run:
        print(try_out(made, path, interpreter(single(python))))
