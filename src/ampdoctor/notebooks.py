"""A notebook as one script, in which line 3005 is line 5 of the third code cell."""

import ast
import re
from pathlib import Path
from typing import Literal

import msgspec

from ampdoctor.errors import BadInput
from ampdoctor.text import text_of

_LINES_A_CELL = 1000
_LARGEST_BYTES = 256 << 20
_PRELUDE = "import os as _os; display = print"
# Under these the rest of the cell, or of the line, is Python.
_WRAPPING = re.compile(r"%%?(time|capture|prun)\b *")
_ONLY_IPYTHON = re.compile(r"(\s*)(?:[\w, ]+=\s*)?([%!?].*|.*\?)")


class _Cell(msgspec.Struct):
    cell_type: Literal["code", "markdown", "raw"]
    source: str | list[str] = ""


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def is_notebook(file: str) -> bool:
    return file.endswith(".ipynb")


def source_of(file: str) -> bytes:
    """The Python in one of the user's files."""
    return script_of(file).encode() if is_notebook(file) else Path(file).read_bytes()


def line_text(file: str, line: int) -> str:
    if is_notebook(file):
        return f"{file}, code cell {line // _LINES_A_CELL}, line {line % _LINES_A_CELL}"
    return f"{file}:{line}"


def script_of(file: str) -> str:
    try:
        if Path(file).stat().st_size > _LARGEST_BYTES:
            raise BadInput(f"{file} is over {_LARGEST_BYTES >> 20} MB, the limit for a notebook. Clear its outputs.")
        cells = msgspec.json.decode(text_of(Path(file).read_bytes()), type=_Notebook).cells
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {file} as a notebook: {error}. Save it again from Jupyter.") from error
    lines = [_PRELUDE]
    for number, cell in enumerate((cell for cell in cells if cell.cell_type == "code"), 1):
        own = _plain_python(re.split(r"\r?\n", "".join(cell.source)))
        if len(own) >= _LINES_A_CELL:
            raise BadInput(f"Code cell {number} of {file} has over {_LINES_A_CELL - 1} lines, the limit. Split it.")
        lines += [""] * (number * _LINES_A_CELL - len(lines)) + own
    return "\n".join(lines) + "\n"


def _plain_python(lines: list[str]) -> list[str]:
    """Only a line that Python rejects is a magic: one inside a string or a formula may begin with % too."""
    first = next((at for at, line in enumerate(lines) if line.strip()), 0)
    if lines[first].startswith("%%"):
        if not _WRAPPING.match(lines[first]):
            return []
        lines[first] = ""
    while True:
        try:
            ast.parse("\n".join(lines))
            return lines
        except SyntaxError as error:
            at = min(len(lines), error.lineno or 1) - 1
            if not (magic := _ONLY_IPYTHON.fullmatch(lines[at])):
                return lines
            lines[at] = magic[1] + _instead_of(magic[2])


def _instead_of(magic: str) -> str:
    """Shell commands are left out: they install and download, which was done when the notebook was first run."""
    if wrapping := _WRAPPING.match(magic):
        return magic[wrapping.end() :] or "pass"
    if variable := re.fullmatch(r"%(?:set_)?env +(\w+) *[= ] *(.*)", magic):
        return f"_os.environ[{variable[1]!r}] = {variable[2].strip()!r}"
    if folder := re.fullmatch(r"%cd +(.+)", magic):
        return f"_os.chdir(_os.path.expanduser({folder[1].strip(chr(34) + chr(39) + ' ')!r}))"
    return "pass"
