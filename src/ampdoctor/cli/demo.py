from pathlib import Path

import typer

from ampdoctor.cli.output import Html, Json
from ampdoctor.cli.run import run
from ampdoctor.cli.targets import NoSandbox, Python


def demo(
    context: typer.Context, python: Python = None, no_sandbox: NoSandbox = False, json: Json = None, html: Html = None
) -> None:
    """Diagnose a bundled script, on the GPU if there is one."""
    context.obj = [str(Path(__file__).parent.parent / "examples" / "tiny_lm.py")]
    run(context, python=python, no_sandbox=no_sandbox, json=json, html=html)
