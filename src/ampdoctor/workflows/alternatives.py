"""Measures two set-ups of one script in alternation: two interpreters, or without and with a variable."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ampdoctor.errors import BadInput, ScriptFailed
from ampdoctor.measure.timings import Timing
from ampdoctor.process.events import carry_out
from ampdoctor.process.gpu import GpuWatch
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.process.target import Target, target_of
from ampdoctor.record.run import Record, save
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.workflows.compare import compare_records
from ampdoctor.workflows.examination import Examination, record_of
from ampdoctor.workflows.run import notice_fixed_half, observe, profile, with_gpu_state

# Each turn is a fresh process. Alternating them spreads any drift of the machine over both sides.
_TURNS = 2
_TURN_S = 4.0


def alternatives_of(words: list[str], pythons: list[str], assignments: list[str]) -> list[tuple[str, Target]]:
    """One target, or two with a label for each."""
    env: dict[str, str | None] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not name or not equals:
            raise BadInput(f"--env takes NAME=VALUE, or NAME= to unset a variable; not {assignment!r}.")
        env[name] = value or None
    if len(pythons) > 2 or (len(pythons) == 2 and env):
        raise BadInput("Compare two things at a time: two --python, or one set of --env.")
    if len(pythons) == 2:
        return [(python, target_of(words, python)) for python in pythons]
    python = pythons[0] if pythons else None
    plain = ("as it is", target_of(words, python))
    return [plain, ("with --env", target_of(words, python, env))] if env else [plain]


def compare_live(targets: list[tuple[str, Target]], folder: Path, options: Options) -> tuple[Record, Record] | None:
    """The comparison, and the second set-up's own record. None on a node that only follows another's lead."""
    seconds = (options.budget or 0) / (2 * _TURNS + 2) or _TURN_S
    with ExitStack() as stack:
        pools = []
        for number, (_, target) in enumerate(targets, 1):
            (folder / str(number)).mkdir()
            pools.append(stack.enter_context(ProcessPool(target, folder / str(number), options)))
        outcome = carry_out(lambda: _take_turns(pools, seconds), *pools)
        if outcome is None:
            return None
        sides = zip(outcome.latest or [None, None], pools, strict=True)
        records = [record_of(examined, pool, outcome.interrupted) for examined, pool in sides]
    for record, pool in zip(records, pools, strict=True):
        save(record, pool.folder / "record.json")
    if outcome.interrupted and not all((each := record.variant(AS_WRITTEN)) and each.blocks for record in records):
        return records[0], records[1]
    result = compare_records(records[0], records[1], (targets[0][0], targets[1][0]))
    result.interrupted = outcome.interrupted
    return result, records[1]


def _take_turns(pools: list[ProcessPool], seconds: float) -> Iterator[list[Examination | None]]:
    sides: list[Examination | None] = [None] * len(pools)
    with GpuWatch() as gpu:
        for turn in range(_TURNS):
            for index, pool in enumerate(pools):
                examined = _timed_again(sides[index] or observe(pool), seconds)
                if turn == _TURNS - 1:
                    for place, timing in enumerate(_main_timings(examined)):
                        examined = profile(examined, timing, place)
                pool.release()
                sides[index] = with_gpu_state(notice_fixed_half(examined), gpu)
                yield list(sides)


def _main_timings(examined: Examination) -> list[Timing]:
    return examined.variants.distinct(examined.subject_name, "fp32", AS_WRITTEN, only=True)


def _timed_again(examined: Examination, seconds: float) -> Examination:
    earlier = _main_timings(examined)
    empty = examined.variants.updated(replace(timing, blocks=()) for timing in earlier)
    timed = examined.timer.compare([empty[timing.name] for timing in earlier], empty["fp32"], seconds)
    pairs = zip(earlier, timed.timings, strict=True)
    variants = empty.updated(replace(new, blocks=old.blocks + new.blocks) for old, new in pairs)
    if not variants[AS_WRITTEN].blocks:
        log = examined.timer.pool.log
        raise ScriptFailed(f"The script failed as written: {variants[AS_WRITTEN].error}. Its output is in {log}.")
    return replace(examined, variants=variants, stopped_because=timed.stopped_because)
