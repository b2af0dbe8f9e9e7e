"""An edit as runs of lines that replace others: how to make them, combine them and show them."""

import difflib
import io
import os
import tokenize
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ampdoctor.errors import BadInput
from ampdoctor.notebooks import source_of
from ampdoctor.record.setting import Hunk, SourceEdit


class Conflict(Exception):
    """Two edits change the same lines, or the file is no longer the one that they were made for."""


def hunks_between(file: str, before: bytes, after: bytes) -> list[Hunk]:
    old, new = lines_of(before), lines_of(after)
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [Hunk(file, a + 1, old[a:b], new[c:d]) for kind, a, b, c, d in changes if kind != "equal"]


def edited_files(edits: Iterable[SourceEdit]) -> dict[str, bytes]:
    hunks = [hunk for edit in edits for hunk in edit.hunks]
    distinct = [hunk for index, hunk in enumerate(hunks) if hunk not in hunks[:index]]  # such as a shared import
    files = dict.fromkeys(hunk.file for hunk in distinct)
    return {file: _applied(file, [hunk for hunk in distinct if hunk.file == file]) for file in files}


def can_combine(edits: Iterable[SourceEdit]) -> bool:
    try:
        edited_files(edits)
    except Conflict:
        return False
    return True


def folder_of_diff(edits: Sequence[SourceEdit]) -> str:
    """The current one if it holds all the files, since neither `git apply` nor `patch` follows a path out of it."""
    folders, here = [os.path.dirname(os.path.abspath(hunk.file)) for edit in edits for hunk in edit.hunks], os.getcwd()
    return here if os.path.commonpath([here, *folders]) == here else os.path.commonpath(folders)


def unified_diff(edits: Sequence[SourceEdit]) -> bytes:
    """For `git apply` or `patch -p1` in `folder_of_diff`."""
    parts: list[bytes] = []
    folder = folder_of_diff(edits)
    for file, after in edited_files(edits).items():
        name = os.path.relpath(file, folder)
        old, new = (os.fsencode(f"{side}/{name}") + b"\t" * (" " in name) for side in "ab")
        before = source_of(file).splitlines(True)
        parts += difflib.diff_bytes(difflib.unified_diff, before, after.splitlines(True), old, new)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in parts)


def encoding_of(source: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(source).readline)[0]


def lines_of(source: bytes) -> list[str]:
    return io.StringIO(source.decode(encoding_of(source)), newline="").readlines()


def _applied(file: str, hunks: list[Hunk]) -> bytes:
    try:
        source = source_of(file)
    except (BadInput, OSError) as error:
        raise Conflict(f"{file} cannot be read") from error
    lines, hunks = lines_of(source), sorted(hunks, key=lambda hunk: (hunk.line, len(hunk.old)))
    if any(first.line + len(first.old) > second.line for first, second in pairwise(hunks)):
        raise Conflict(f"two edits change the same lines of {file}")
    for hunk in reversed(hunks):
        span = slice(hunk.line - 1, hunk.line - 1 + len(hunk.old))
        if lines[span] != hunk.old:
            raise Conflict(f"{file} has changed meanwhile")
        lines[span] = hunk.new
    return "".join(lines).encode(encoding_of(source))
