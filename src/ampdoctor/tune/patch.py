"""Writes a recipe's plain edits as a unified diff, once a patched copy has passed its timing and its twin run."""

from functools import reduce
from pathlib import Path

from ampdoctor.edits.hunks import hunks_between, unified_diff
from ampdoctor.errors import AmpdoctorError
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.record.results import Ingredient, Tuning
from ampdoctor.record.run import Record, write_file
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Setting, SourceEdit
from ampdoctor.rules.wording import ms, times
from ampdoctor.tune.safety import Judge
from ampdoctor.tune.workload import workload_of

_TIMING_S = 4.0


def write_patch(record: Record, tuning: Tuning, path: Path, timer: Timer, judge: Judge) -> str:
    """Gives a sentence for the report."""
    import libcst

    from ampdoctor.edits.settings import Editor

    script = record.script
    if script is None or script.site is None or not Path(script.site[0]).is_file():
        return "No patch was written: the model's call is in no file of yours."
    file, source = script.site[0], Path(script.site[0]).read_bytes()
    device = record.environment.device.kind if record.environment and record.environment.device else "cuda"
    try:
        editor = Editor(source, script, workload_of(record, record.main_profile()), device.replace("rocm", "cuda"))
    except libcst.ParserSyntaxError as error:
        return f"No patch was written: libcst cannot parse the script ({error.message})."
    made = [each for each in tuning.ingredients if editor.add(each.change)]
    left_out = ", ".join(_left_out(each, script) for each in tuning.ingredients if each not in made)
    edit = SourceEdit("the patch", hunks_between(file, source, editor.edited()))
    if not edit.hunks:
        return f"No patch was written: no ingredient of the recipe is a safe edit of this script: {left_out}."
    try:
        patched = timer.time(Timing("the patched copy", Setting(edits=[edit])), _TIMING_S)
        if not (patched.ran and patched.finite):
            return f"No patch was written: the patched copy failed ({patched.error or 'its outputs are not finite'})."
        if patched.step_ms >= tuning.as_written_ms and all(each.speedup for each in made):
            return f"No patch was written: a patched copy took {ms(patched.step_ms)} a step, which is no gain."
        check = judge.patch(patched.setting, reduce(Setting.changed, (each.change for each in made), Setting()))
        if not check.passed:
            return f"No patch was written: the patched copy did not pass its twin run ({check.reason})."
        write_file(path, unified_diff([edit]))
    except KeyboardInterrupt:
        return "No patch was written: the run was interrupted before the patched copy had been tried."
    except AmpdoctorError as error:
        return f"No patch was written: {str(error).splitlines()[0]}"
    text = (
        f"The patch is in {path}. A patched copy took {ms(patched.step_ms)} a step, "
        f"{times(tuning.as_written_ms / patched.step_ms)} the speed as written, and passed its twin run."
    )
    return f"{text} It leaves out what is no safe edit: {left_out}." if left_out else text


def _left_out(ingredient: Ingredient, script: Script) -> str:
    reasons = [
        script.edit_obstacles[use.name] for use in ingredient.change.remedies if use.name in script.edit_obstacles
    ]
    return f"{ingredient.summary} ({reasons[0]})" if reasons else ingredient.summary
