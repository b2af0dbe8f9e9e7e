from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ampdoctor.cli.output import check_writable
from ampdoctor.cli.targets import Python, single
from ampdoctor.errors import BadInput


def repro(
    record: Annotated[
        Path, typer.Argument(metavar="RUN.json", help="A record, a trace that has shapes, or a step from `watch`.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="[default: repro.py, or a free name like it]")
    ] = None,
    run: Annotated[bool, typer.Option(help="Whether to run the script, and say if it reproduces.")] = True,
    python: Python = None,
) -> None:
    """Write the smallest standalone script that shows the slowdown, or replays a failed step."""
    from ampdoctor.process.target import interpreter
    from ampdoctor.process.workspace import free_name
    from ampdoctor.record.run import load, write_file
    from ampdoctor.text import text_of
    from ampdoctor.traces.source import Source
    from ampdoctor.workflows.replay_script import replay_source, try_replay
    from ampdoctor.workflows.repro import repro_of, try_out
    from ampdoctor.workflows.trace import diagnose_files

    path = output or free_name("repro", ".py")
    check_writable(path, keep=[str(record)])
    head = text_of(Source(record).head()[:200]) if record.is_file() else ""
    if '"watched"' in head:
        if '"first": null' in text_of(record.read_bytes()):
            raise BadInput(
                "`watch` found no operator in this step, so there is nothing to replay. Try `ampdoctor run`."
            )
        write_file(path, replay_source(record).encode())
        print(f"Wrote {path}. It needs only torch and the saved step, which holds your weights and data.", flush=True)
        outcome = partial(try_replay, path)
    else:
        made = repro_of(load(record) if '"format"' in head else diagnose_files([record]))
        write_file(path, made.source.encode())
        print(f"Wrote {path}. It needs only torch, and holds none of your code or data.", flush=True)
        outcome = partial(try_out, made, path)
    if run:
        print(outcome(interpreter(single(python))))
