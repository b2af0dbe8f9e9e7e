"""What each remedy says about itself. The files are read and not imported, since they need torch."""

import ast
from functools import cache
from pathlib import Path

import msgspec

from ampdoctor.record.setting import AS_WRITTEN, Change, RemedyUse, Setting


class About(msgspec.Struct, forbid_unknown_fields=True):
    title: str
    does: str
    applies: str
    numbers: str
    options: dict[str, str]
    own_process: bool = False  # it cannot be undone, or has to act from the script's start
    slow_start: bool = False
    proof_only: bool = False
    half_only: bool = False
    moves_to_gpu: bool = False
    mantissa_bits: int = 23


@cache
def catalog() -> dict[str, About]:
    found = {}
    for path in sorted(Path(__file__).with_name("probe").glob("remedies/[!_]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "ABOUT":
                found[path.stem.replace("_", "-")] = msgspec.convert(ast.literal_eval(node.value), About)
    return found


def moves_to_gpu(setting: Setting) -> bool:
    return any(catalog()[use.name].moves_to_gpu for use in setting.remedies)


def describe(change: Change | Setting) -> str:
    parts = [change.precision] if change.precision and change.precision != AS_WRITTEN else []
    parts += [_describe_use(use) for use in change.remedies]
    parts += [f"{name} unset" if value is None else f"{name}={value}" for name, value in change.env.items()]
    return " + ".join(parts) or AS_WRITTEN


def _describe_use(use: RemedyUse) -> str:
    title = catalog()[use.name].title if use.name in catalog() else use.name
    options = [
        ", ".join(value) if isinstance(value, list) else f"{name}={value}" for name, value in use.options.items()
    ]
    return f"{title} ({', '.join(options)})" if options else title
