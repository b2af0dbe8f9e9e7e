"""Measures two set-ups of one script in alternation: two interpreters, or without and with a variable."""

from contextlib import ExitStack
from pathlib import Path

from ampdoctor.diagnosis.difference import compare_records
from ampdoctor.diagnosis.live import Examination, examination, repeat_if_outgrown
from ampdoctor.errors import BadInput, ScriptFailed
from ampdoctor.measure.session import Options
from ampdoctor.measure.target import Target, target_of
from ampdoctor.record.run import Record, save
from ampdoctor.record.setting import AS_WRITTEN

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


def compare_live(targets: list[tuple[str, Target]], folder: Path, options: Options) -> tuple[Record, Record]:
    """The comparison, and the second set-up's own record."""
    interrupted = False
    with ExitStack() as stack:
        sides = []
        for index, (_, target) in enumerate(targets):
            (folder / str(index + 1)).mkdir()
            sides.append(stack.enter_context(examination(target, folder / str(index + 1), options)))
        try:
            seconds = (options.budget or 0) / (2 * _TURNS + 2) or _TURN_S
            repeat_if_outgrown(lambda: _take_turns(sides, seconds), *sides)
        except KeyboardInterrupt:
            interrupted = True
        records = [side.finish(interrupted) for side in sides]
    for index, record in enumerate(records):
        save(record, folder / str(index + 1) / "record.json")
    if interrupted and not all((variant := record.variant(AS_WRITTEN)) and variant.blocks for record in records):
        return records[0], records[1]
    result = compare_records(records[0], records[1], (targets[0][0], targets[1][0]))
    result.interrupted = interrupted
    return result, records[1]


def _take_turns(sides: list[Examination], seconds: float) -> None:
    for turn in range(_TURNS):
        for side in sides:
            _take_turn(side, turn, seconds)


def _take_turn(side: Examination, turn: int, seconds: float) -> None:
    if turn == 0:
        side.observe()
    arms = list(dict.fromkeys([side.subject, side.arms["fp32"], side.arms[AS_WRITTEN]]))
    earlier = {arm: arm.blocks for arm in arms}
    try:
        for arm in arms:
            arm.blocks = []
        side.record.stopped_because = side.bench.measure(arms, side.arms["fp32"], seconds)
    finally:
        for arm in arms:
            arm.blocks = earlier[arm] + arm.blocks
    if not side.arms[AS_WRITTEN].blocks:
        raise ScriptFailed(
            f"The script failed as written: {side.arms[AS_WRITTEN].error}. Its output is in {side.record.log}."
        )
    if turn == _TURNS - 1:
        side.profile(arms)
    side.session.stop()
