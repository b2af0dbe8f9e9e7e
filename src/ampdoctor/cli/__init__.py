"""The command line: a file for each command. Heavy imports wait until a command runs."""

import sys
from typing import Annotated

import typer

from ampdoctor import interrupts
from ampdoctor.cli import apply, check, compare, demo, explain, report, repro, run, trace, tune, watch
from ampdoctor.cli.targets import TargetCommand
from ampdoctor.errors import AmpdoctorError, BadInput
from ampdoctor.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command(cls=TargetCommand)(run.run)
app.command(cls=TargetCommand)(tune.tune)
app.command(cls=apply.RecipeCommand)(apply.apply)
app.command(cls=TargetCommand)(watch.watch)
app.command()(trace.trace)
app.command()(check.check)
app.command()(compare.compare)
app.command()(repro.repro)
app.command()(report.report)
app.command()(explain.explain)
app.command()(demo.demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ampdoctor {VERSION}")
        raise typer.Exit


@app.callback()
def _ampdoctor(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find out why fp16 or bf16 is slow, no smaller or wrong. Start with: ampdoctor run train.py"""


def main() -> None:
    interrupts.listen()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="ampdoctor")
    except AmpdoctorError as error:
        from ampdoctor.report.blocks import printable

        print(f"ampdoctor: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except MemoryError:
        print("ampdoctor: there is not enough memory for this. Free some, or raise `ulimit -v`.", file=sys.stderr)
        sys.exit(BadInput.exit_code)
    except BrokenPipeError:
        from ampdoctor.report.terminal import discard_output

        discard_output()
