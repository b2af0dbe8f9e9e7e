"""Splits a command line into ampdoctor's options and the user's own command."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ampdoctor.errors import BadInput

Python = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH", help="The interpreter or virtual environment to use. It needs only the script's own packages."
    ),
]
Timeout = Annotated[
    float, typer.Option(min=1, metavar="SECONDS", help="Give up on a script that makes no step for this long.")
]
Network = Annotated[
    bool, typer.Option("--network", help="Let the script download and stream. Trackers and HTTP uploads stay off.")
]
NoSandbox = Annotated[
    bool,
    typer.Option("--no-sandbox", help="Go on without the kernel's protection. Only Python's own writes are guarded."),
]


class TargetCommand(TyperCommand):
    """Everything from the script, `-m` or `--` onwards is the user's, and goes unread into `context.obj`."""

    own_arguments = 0

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if param.param_type_name == "option"]
        with_value = {name for option in options if not getattr(option, "is_flag", False) for name in option.opts}
        index, arguments = 0, self.own_arguments
        while index < len(args) and args[index] not in ("-m", "--"):
            if not args[index].startswith("-"):
                if not arguments:
                    break
                arguments -= 1
            index += 2 if args[index] in with_value else 1
        ctx.obj = args[index:]
        return super().parse_args(ctx, args[:index])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "(SCRIPT | -m MODULE | -- COMMAND) [ARGS]..."]


def single(pythons: list[str] | None) -> str | None:
    if pythons and len(pythons) > 1:
        raise BadInput("This command takes one --python. Use `ampdoctor run` to compare two.")
    return pythons[0] if pythons else None
