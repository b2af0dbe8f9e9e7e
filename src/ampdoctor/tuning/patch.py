"""Writes a recipe's plain edits as a unified diff, once a patched copy has passed its timing and its twin run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

from msgspec.structs import replace

from ampdoctor.changes import options_of, specs_of
from ampdoctor.edits.hunks import can_combine, folder_of_diff, hunks_between, unified_diff
from ampdoctor.errors import AmpdoctorError
from ampdoctor.frameworks import words_for
from ampdoctor.frameworks.options import choosing
from ampdoctor.frameworks.options import setting as setting_advice
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.measure.twin.judge import Judge
from ampdoctor.notebooks import is_notebook
from ampdoctor.record.results import Finding, Ingredient, Tuning
from ampdoctor.record.run import Record, write_file
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Change, Setting, SourceEdit
from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import Scope
from ampdoctor.rules import RULES
from ampdoctor.rules.wording import ms, times
from ampdoctor.tuning.workload import workload_of

_TIMING_S = 4.0
_NEAR_THE_RECIPE = 1.1


@dataclass(frozen=True)
class _Draft:
    edit: SourceEdit  # for the ingredients in `made`
    made: list[Ingredient]
    others: list[SourceEdit]
    left_out: str


class _NoPatch(Exception):
    pass


def write_patch(
    record: Record,
    tuning: Tuning | None,
    edits: list[SourceEdit],
    written_ms: float,
    path: Path,
    timer: Timer,
    judge: Judge,
) -> str:
    """Gives a sentence for the report."""
    ingredients = tuning.ingredients if tuning else []
    try:
        draft, step_ms = _fullest(
            partial(_draft, record, ingredients, edits, judge), partial(_tried, written_ms, timer, judge)
        )
        write_file(path, unified_diff([draft.edit, *draft.others]))
    except _NoPatch as failure:
        return f"No patch was written: {failure}."
    except KeyboardInterrupt:
        return "No patch was written: the run was interrupted before the patched copy had been tried."
    except AmpdoctorError as error:
        return f"No patch was written: {str(error).splitlines()[0]}"
    text = (
        f"The patch is in {path}. A patched copy took {ms(step_ms)} a step, "
        f"{times(written_ms / step_ms)} the speed as written, and passed its twin run."
    )
    if (folder := folder_of_diff([draft.edit, *draft.others])) != str(Path.cwd()):
        text += f" Apply it in {folder}."
    if tuning and step_ms > _NEAR_THE_RECIPE * tuning.step_ms:
        text += f" The recipe is {times(step_ms / tuning.step_ms)} faster still."
    return f"{text} It leaves out what is no safe edit: {draft.left_out}." if draft.left_out else text


def _fullest(
    draft_without: Callable[[dict[str, str]], _Draft], time: Callable[[_Draft], float]
) -> tuple[_Draft, float]:
    """Where the whole patch fails, each edit that may be why is left out in turn, and then all of them."""
    whole = draft_without({})
    try:
        return whole, time(whole)
    except _NoPatch as error:
        failure = reason = error
    suspects = [use.name for each in whole.made for use in each.change.remedies if catalog()[use.name].edit_may_fail]
    for names in [[name] for name in suspects] + [suspects] * (len(suspects) > 1):
        try:
            draft = draft_without(dict.fromkeys(names, str(reason)))
            return draft, time(draft)
        except _NoPatch as error:
            failure = error
    raise failure


def _draft(
    record: Record, ingredients: list[Ingredient], edits: list[SourceEdit], judge: Judge, failed: dict[str, str]
) -> _Draft:
    import libcst

    from ampdoctor.edits.settings import Editor

    script = record.script and replace(record.script, edit_obstacles=record.script.edit_obstacles | failed)
    if script is None or script.site is None or not Path(script.site[0]).is_file():
        raise _NoPatch("the model's call is in no file of yours")
    if script.family != "torch":
        raise _NoPatch("patches cover PyTorch. `ampdoctor apply` runs the script under the recipe")
    if is_notebook(script.site[0]):
        raise _NoPatch("a diff cannot be applied to a notebook")
    file, source = script.site[0], Path(script.site[0]).read_bytes()
    device = record.environment.device.kind if record.environment and record.environment.device else "cuda"
    try:
        editor = Editor(source, script, workload_of(record, record.main_profile()), device.replace("rocm", "cuda"))
    except libcst.ParserSyntaxError as error:
        raise _NoPatch(f"libcst cannot parse the script ({error.message})") from None
    # An edit of the layer itself is plainer than one that sees every operator.
    plainer = [each for each in ingredients if _is_operators(each) and _stand_in(each, record, edits, judge)]
    made = [each for each in ingredients if each not in plainer and editor.add(each.change)]
    edit = SourceEdit("the patch", hunks_between(file, source, editor.edited()))
    fitting = [each for each in edits if not each.by_hand and can_combine([edit, each])]
    unmade = []
    for ingredient in (each for each in ingredients if each not in made):
        if instead := _stand_in(ingredient, record, [edit, *fitting], judge):
            fitting.append(instead)
        else:
            unmade.append(ingredient)
    left_out = ", ".join(
        [_left_out(each, script) for each in unmade]
        + [each.summary + (f" ({each.by_hand})" if each.by_hand else "") for each in edits if each not in fitting]
    )
    if not (edit.hunks or fitting):
        raise _NoPatch(f"nothing that was found is a safe edit of this script: {left_out}")
    return _Draft(edit, made, fitting, left_out)


def _tried(written_ms: float, timer: Timer, judge: Judge, draft: _Draft) -> float:
    """Gives the patched copy's step, in ms."""
    patched = timer.time(Timing("the patched copy", Setting(edits=[draft.edit, *draft.others])), _TIMING_S)
    if not (patched.ran and patched.finite):
        raise _NoPatch(f"the patched copy failed ({patched.error or 'its outputs are not finite'})")
    if patched.step_ms >= written_ms and all(each.speedup for each in draft.made):
        raise _NoPatch(f"a patched copy took {ms(patched.step_ms)} a step, which is no gain")
    # Each source edit has had a twin run of its own.
    setting = reduce(Setting.changed, (each.change for each in draft.made), Setting())
    if draft.edit.hunks and not (check := judge.patch(Setting(edits=[draft.edit]), setting)).passed:
        raise _NoPatch(f"the patched copy did not pass its twin run ({check.reason})")
    return patched.step_ms


def _is_operators(ingredient: Ingredient) -> bool:
    return any(spec.scope is Scope.OPERATOR for spec in specs_of(ingredient.change))


def _stand_in(ingredient: Ingredient, record: Record, beside: list[SourceEdit], judge: Judge) -> SourceEdit | None:
    found = next((each for each in edits_for(ingredient, record.findings) if can_combine([*beside, each])), None)
    return found if found and judge.edit(Setting(), found).passed else None


def edits_for(ingredient: Ingredient, findings: list[Finding]) -> list[SourceEdit]:
    """Those that cure the same finding as its remedy."""
    single = [finding for finding in findings if not RULES[finding.rule].is_residual]  # the others have many causes
    cured = [finding for finding in single if any(trial.change == ingredient.change for trial in finding.trials)]
    return [edit for finding in cured for trial in finding.trials for edit in trial.change.edits if not edit.by_hand]


def _left_out(ingredient: Ingredient, script: Script) -> str:
    reasons = [
        script.edit_obstacles[use.name] for use in ingredient.change.remedies if use.name in script.edit_obstacles
    ]
    reasons += filter(None, [by_option(ingredient.change, script)])
    return f"{ingredient.summary} ({reasons[0]})" if reasons else ingredient.summary


def by_option(change: Change, script: Script) -> str | None:
    """How to make the change through one of the script's own options."""
    words = words_for("torch", script)
    if change.precision and any(
        choosing(each, change.precision) or each.kind == "key" for each in script.origins.get("precision", ())
    ):
        return words.switch_to(change.precision)
    workers = max([0, *(catalog()[use.name].workers(options_of(use)) for use in change.remedies)])
    origin = words.origin("workers")
    return setting_advice(origin, workers) if origin and workers else None
