"""The record itself, and its file."""

import os
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from ampdoctor.errors import BadInput
from ampdoctor.record.environment import Environment
from ampdoctor.record.machine import Difference, Rate
from ampdoctor.record.migrations import fill_in
from ampdoctor.record.numbers import Numbers
from ampdoctor.record.profile import Profile
from ampdoctor.record.results import (
    Candidate,
    Ceiling,
    Edited,
    Finding,
    Kind,
    Note,
    OperatorChange,
    Rank,
    TraceFile,
    Tuning,
    Variant,
)
from ampdoctor.record.script import Script
from ampdoctor.text import text_of
from ampdoctor.version import VERSION

FORMAT = 1
MAX_RECORD_BYTES = 512 << 20
Protection = Literal["namespaces", "landlock", "python"]


class Record(Struct, kw_only=True):
    format: int = FORMAT
    command: Literal["run", "tune", "trace", "check", "compare"]
    version: str = VERSION
    verdict: str = ""
    target: list[str] = []
    folder: str | None = None
    subject: str | None = None  # the variant that the findings are about
    examined: list[Kind] = []
    variants: list[Variant] = []
    findings: list[Finding] = []
    refuted: list[Finding] = []
    notes: list[Note] = []
    traces: list[TraceFile] = []
    recipe: Tuning | None = None
    edited: Edited | None = None
    candidates: list[Candidate] = []
    operators: list[OperatorChange] = []
    ceiling: Ceiling | None = None
    ranks: list[Rank] = []
    rates: list[Rate] = []
    difference: Difference | None = None
    environment: Environment | None = None
    script: Script | None = None
    numbers: Numbers | None = None
    stopped_because: str | None = None
    interrupted: bool = False
    start_up_s: float = 0.0  # in the script's own start-up, over all launches
    measuring_s: float = 0.0
    checking_s: float = 0.0  # of that, on memory and numbers, with their twin runs
    log: str | None = None
    protection: Protection | None = None  # what kept the measured job from the user's files

    def variant(self, name: str | None) -> Variant | None:
        """Follows `same_as`, so that the result has the blocks and the profile."""
        found = next((variant for variant in self.variants if variant.name == name), None)
        return self.variant(found.same_as) if found and found.same_as and found.same_as != name else found

    def main_profile(self) -> Profile | None:
        subject = self.variant(self.subject)
        return subject.profile if subject else self.traces[-1].profile if self.traces else None


def save(record: Record, path: Path) -> None:
    """For its owner alone, since it holds the command line."""
    write_file(path, msgspec.json.encode(record) + b"\n", 0o600)


def write_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """All or nothing, so that a full disk cannot leave half a file in place of a whole one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
        else:
            partial.touch(mode)
            partial.write_bytes(content)
            partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise BadInput(f"Cannot write {path}: {error.strerror}. Choose another place, or free some space.") from error


def load(path: Path) -> Record:
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise BadInput(f"{path} is over {MAX_RECORD_BYTES >> 20} MB, the limit for a record. Is it a trace?")
        text = text_of(path.read_bytes())
        written = msgspec.json.decode(text, type=_Header).format
        if written > FORMAT:
            raise BadInput(f"{path} has format {written}, and this ampdoctor reads up to {FORMAT}. Upgrade ampdoctor.")
        record = msgspec.json.decode(text, type=Record)
        _check_measurements(record.variants)
        fill_in(record.findings + record.refuted, record.variants)
        return record
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} is not a whole ampdoctor record ({error}). Pass a file written by --json; "
            "for a profiler's file use `ampdoctor trace`."
        ) from error


def _check_measurements(variants: list[Variant]) -> None:
    """Comparisons are made from blocks, so each time must lead to some."""
    borrowers = {variant.name for variant in variants if variant.same_as}
    for index, variant in enumerate(variants):
        if variant.same_as in borrowers:
            raise ValueError(f"`$.variants[{index}].same_as` names a variant with no measurements of its own")
        if variant.step_ms and not variant.blocks and not variant.same_as:
            raise ValueError(f"`$.variants[{index}]` has a step time and no blocks")


class _Header(Struct):
    format: int
