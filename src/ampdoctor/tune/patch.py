"""Writes a recipe's plain edits as a unified diff, and checks a patched copy by timing and by a twin run."""

import difflib
import os
from functools import reduce
from pathlib import Path

from ampdoctor.diagnosis.live import examination
from ampdoctor.errors import AmpdoctorError
from ampdoctor.measure import stats
from ampdoctor.measure.target import Target
from ampdoctor.record.results import Ingredient, Tuning
from ampdoctor.record.run import Record, write_file
from ampdoctor.record.script import Script
from ampdoctor.record.setting import AS_WRITTEN, Setting
from ampdoctor.rules.wording import ms, times
from ampdoctor.tune.safety import Judge
from ampdoctor.tune.workload import workload_of

# Runs the copy under the original's name, so that imports and paths relative to the script still work.
_RUN_COPY = (
    "import os, sys; _, _copy, *sys.argv = sys.argv; __file__ = os.path.abspath(sys.argv[0]); "
    "sys.path[0] = os.path.dirname(__file__); exec(compile(open(_copy, 'rb').read(), __file__, 'exec'))"
)
_TIMING_S = 4.0


def write_patch(record: Record, tuning: Tuning, path: Path, judge: Judge) -> str:
    """Gives a sentence for the report."""
    import libcst

    from ampdoctor.tune.edits import Editor

    session, script = judge.runs.session, record.script
    target = session.target
    original = Path(script.site[0]) if script and script.site else None
    if (
        script is None
        or original is None
        or not os.path.isfile(target.command[1])
        or not original.samefile(target.command[1])
    ):
        return "No patch was written: patches cover a script that is run by its path and holds the model's call itself."
    source = original.read_bytes()
    device = record.environment.device.kind if record.environment and record.environment.device else "cuda"
    try:
        editor = Editor(source, script, workload_of(record, record.main_profile()), device.replace("rocm", "cuda"))
    except libcst.ParserSyntaxError as error:
        return f"No patch was written: libcst cannot parse the script ({error.message})."
    made = [each for each in tuning.ingredients if editor.add(each.change)]
    left_out = ", ".join(_left_out(each, script) for each in tuning.ingredients if each not in made)
    edited = editor.edited()
    if edited == source:
        return f"No patch was written: no ingredient of the recipe is a safe edit of this script: {left_out}."

    copy = session.folder / "patched" / original.name
    copy.parent.mkdir()
    copy.write_bytes(edited)
    patched = Target([target.command[0], "-c", _RUN_COPY, str(copy), *target.command[1:]], target.shown, target.env)
    try:
        with examination(patched, copy.parent, session.options) as examined:
            examined.observe()
            arm = examined.arms[AS_WRITTEN]
            examined.bench.measure([arm], arm, _TIMING_S)
            if not arm.blocks or not arm.finite:
                return f"No patch was written: the patched copy failed ({arm.error or 'its outputs are not finite'})."
            step_ms = stats.mean_ms(arm.blocks)
            if step_ms >= tuning.as_written_ms and all(each.speedup for each in made):
                return f"No patch was written: a patched copy took {ms(step_ms)} a step, which is no gain."
            check = judge.patch(examined.session, reduce(Setting.changed, (each.change for each in made), Setting()))
        if not check.passed:
            return f"No patch was written: the patched copy did not pass its twin run ({check.reason})."
        write_file(path, unified_diff(source, edited, os.path.relpath(original)))
    except KeyboardInterrupt:
        return "No patch was written: the run was interrupted before the patched copy had been tried."
    except AmpdoctorError as error:
        return f"No patch was written: {str(error).splitlines()[0]} The patched copy is {copy}."
    text = (
        f"The patch is in {path}. A patched copy took {ms(step_ms)} a step, {times(tuning.as_written_ms / step_ms)} "
        "the speed as written, and passed its twin run."
    )
    return f"{text} It leaves out what is no safe edit: {left_out}." if left_out else text


def _left_out(ingredient: Ingredient, script: Script) -> str:
    reasons = [
        script.edit_obstacles[use.name] for use in ingredient.change.remedies if use.name in script.edit_obstacles
    ]
    return f"{ingredient.summary} ({reasons[0]})" if reasons else ingredient.summary


def unified_diff(before: bytes, after: bytes, name: str) -> bytes:
    old, new = (os.fsencode(f"{side}/{name}") + b"\t" * (" " in name) for side in "ab")
    lines = difflib.diff_bytes(difflib.unified_diff, before.splitlines(True), after.splitlines(True), old, new)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
