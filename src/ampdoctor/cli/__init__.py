"""The command line: a file for each command. Heavy imports wait until a command runs."""

import signal
import sys
from typing import Annotated

import typer

from ampdoctor import __version__
from ampdoctor.cli import apply, check, compare, demo, explain, report, repro, run, trace, tune
from ampdoctor.cli.targets import TargetCommand
from ampdoctor.errors import AmpdoctorError

_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command(cls=TargetCommand)(run.run)
app.command(cls=TargetCommand)(tune.tune)
app.command(cls=apply.RecipeCommand)(apply.apply)
app.command()(trace.trace)
app.command()(check.check)
app.command()(compare.compare)
app.command()(repro.repro)
app.command()(report.report)
app.command()(explain.explain)
app.command()(demo.demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ampdoctor {__version__}")
        raise typer.Exit


@app.callback()
def _ampdoctor(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find out why fp16 or bf16 is not faster than fp32. Start with: ampdoctor run train.py"""


def _interrupt(*_: object) -> None:
    """Only once: a second signal must not cut short the ending of the job and the saving of the record."""
    for number in _ENDING:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def main() -> None:
    for number in _ENDING:
        # nohup has set SIGHUP to be ignored.
        if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="ampdoctor")
    except AmpdoctorError as error:
        from ampdoctor.report.blocks import printable

        print(f"ampdoctor: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        from ampdoctor.report.terminal import discard_output

        discard_output()
