"""The whole of `tune`: diagnose, search, confirm in a fresh process, and write the result down."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ampdoctor.changes import describe, specs_of
from ampdoctor.diagnosis.live import DEFAULT_BUDGET_S, Examination, examination, repeat_if_outgrown
from ampdoctor.errors import BadInput, ScriptFailed
from ampdoctor.measure import stats
from ampdoctor.measure.arms import Arm
from ampdoctor.measure.launch import Follower
from ampdoctor.measure.proof import prove
from ampdoctor.measure.session import Options
from ampdoctor.measure.target import Target
from ampdoctor.measure.twin.agreement import UPDATES
from ampdoctor.record.results import Finding, Note, Tuning
from ampdoctor.record.run import Record, write_file
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.remedies.spec import Scope
from ampdoctor.rules.wording import times
from ampdoctor.tune.curve import compare_curves
from ampdoctor.tune.patch import write_patch
from ampdoctor.tune.recipe import recipe_text
from ampdoctor.tune.safety import Judge
from ampdoctor.tune.search import Search

_CONFIRMING_S = _PROVING_S = 8.0
_CONFIRMED_WITHIN = 0.05
# One run of a loss curve may take this share of the budget.
_CURVE_SHARE = 0.05


@dataclass(frozen=True)
class TuneOptions:
    budget: float
    recipe: Path
    patch: Path | None
    curve_steps: int
    allowed: tuple[str, ...] = ()


def tune_script(target: Target, folder: Path, options: Options, wishes: TuneOptions) -> Record | None:
    """None on a node that only follows another's lead."""
    short = wishes.budget < 4 * DEFAULT_BUDGET_S
    # The findings are proven afterwards, mostly with the search's own timings.
    options = replace(options, budget=wishes.budget / 3 if short else None, prove=False)
    search: Search | None = None
    judge: Judge | None = None
    tuning: Tuning | None = None
    interrupted = False

    def find_recipe(examined: Examination) -> None:
        nonlocal search, judge, tuning
        search, judge, tuning = None, None, None
        examined.run()
        if not (written := examined.arms[AS_WRITTEN]).blocks:
            raise ScriptFailed(
                f"The script failed as written before it could be timed: {written.error}\n"
                f"Make it run for longer on its own first. Its whole output is in {examined.record.log}."
            )
        step_s, curve_s = stats.mean_ms(written.blocks) / 1000, _CURVE_SHARE * wishes.budget
        judge = Judge(examined.session, step_s, curve_s, not written.finite, examined.script.scaler)
        search = Search(examined, judge, wishes.budget - min(_CONFIRMING_S, wishes.budget / 8), wishes.allowed)
        search.run()
        tuning = _confirm(examined, search)
        seconds = min(_PROVING_S, wishes.budget - examined.session.clock())
        prove(examined.record.findings, examined.bench, examined.subject, search.measured(), seconds)
        if tuning and wishes.curve_steps:
            tuning.curve = compare_curves(judge.runs, tuning.setting, wishes.curve_steps)

    with examination(target, folder, options) as examined:
        try:
            repeat_if_outgrown(lambda: find_recipe(examined), examined)
        except KeyboardInterrupt:
            interrupted = True
        except Follower:
            examined.session.follow()
            return None
        record = examined.finish(interrupted)
        record.command, record.candidates, record.recipe = "tune", search.tried if search else [], tuning
        if judge is not None:
            _write(record, judge, wishes)
    if tuning is None:
        record.verdict = f"{_why_no_recipe(record, search)} {record.verdict}"
    else:
        record.verdict = recipe_verdict(tuning) + larger_edit(record.findings, tuning.as_written_ms - tuning.step_ms)
    return record


def _confirm(examined: Examination, search: Search) -> Tuning | None:
    best = search.best
    if not best.ingredients:
        return None
    examined.session.options.progress("Confirming in a fresh process")
    if not examined.session.several_nodes:
        examined.session.stop()
    original = examined.arms[AS_WRITTEN]
    written = Arm(AS_WRITTEN, original.setting, is_as_written=True)
    winner = Arm("the recipe", search.for_recipe(best.arm.setting))
    examined.bench.race(winner, written, [_CONFIRMING_S] * 3, widest=_CONFIRMED_WITHIN)
    if winner.error or not winner.blocks or not winner.finite:
        examined.record.notes.append(
            Note("unconfirmed", f"{describe(winner.setting)} failed in a fresh process: {winner.error}")
        )
        return None
    reference = written.blocks or original.blocks
    comparison = stats.compare(reference, winner.blocks)
    if comparison.verdict != "faster" and all(each.speedup for each in best.ingredients):
        examined.record.notes.append(
            Note("unconfirmed", f"{describe(winner.setting)} was no faster in a fresh process.")
        )
        return None
    step_ms, written_ms = stats.mean_ms(winner.blocks), stats.mean_ms(reference)
    # By now the compiler's cache is warm, so the first measurement of each start-up counts too.
    start_up_s = max(
        [max(0.0, (winner.warm_up_ms or 0) - (written.warm_up_ms or 0)) / 1000]
        + [each.start_up_s for each in best.ingredients]
    )
    gains = comparison.verdict == "faster" and written_ms > step_ms
    pays_back = math.ceil(1000 * start_up_s / (written_ms - step_ms)) if gains else 0
    return Tuning(
        comparison.speedup,
        None,
        winner.setting,
        step_ms,
        written_ms,
        comparison.interval,
        best.ingredients,
        start_up_s,
        pays_back,
        best.check,
        allowed=[spec.allowance for spec in specs_of(winner.setting) if spec.allowance],
    )


def _write(record: Record, judge: Judge, wishes: TuneOptions) -> None:
    tuning = record.recipe
    if tuning is None or record.environment is None:
        return
    text = recipe_text(tuning, record.environment)
    for path in (judge.runs.session.folder / "recipe.toml", wishes.recipe):
        try:
            write_file(path, text)
            tuning.path = str(path)
        except BadInput as error:
            record.notes.append(Note("unwritten", str(error)))
    if wishes.patch is not None and not record.interrupted:
        tuning.patch = write_patch(record, tuning, wishes.patch, judge)


def _why_no_recipe(record: Record, search: Search | None) -> str:
    if record.interrupted or search is None:
        return "The search was interrupted before a recipe was confirmed."
    if search.best.ingredients:
        return "No recipe: what the search found did not hold in a fresh process."
    if any(each.outcome.startswith("rejected") for each in search.tried):
        return "No recipe: what was faster did not pass its twin run."
    if search.left_open:
        return "Nothing beats the script as written so far; a larger --budget may find more."
    return "Nothing beats the script as written."


def needs_edit(finding: Finding) -> bool:
    return not finding.trials or any(spec.scope is Scope.SOURCE for spec in specs_of(finding.trials[0].change))


def larger_edit(findings: list[Finding], saved_ms: float) -> str:
    """A sentence on a finding that no recipe can cure, where it costs more than the recipe saves."""
    for number, finding in enumerate(findings, 1):
        if needs_edit(finding) and finding.cost_ms > saved_ms:
            return f" An edit to the script may gain more: see finding {number}, {finding.rule}."
    return ""


def recipe_verdict(tuning: Tuning) -> str:
    if tuning.curve and not tuning.curve.follows:
        doubt = "strays from fp32's. Do not use it"
        if not tuning.curve.strays:
            doubt = "could not be judged: two fp32 runs differ about as much. Try a longer --curve"
        return f"{describe(tuning.setting)} is {times(tuning.speedup)} faster, but its loss {doubt}."
    low, high = tuning.interval or (tuning.speedup, tuning.speedup)
    if low <= 1 <= high:
        return f"{describe(tuning.setting)} makes the numbers right, with no clear change in the step time."
    if tuning.speedup < 1:
        return f"{describe(tuning.setting)} makes the numbers right, at {times(1 / tuning.speedup)} the step time."
    gain = f"{describe(tuning.setting)} is {times(tuning.speedup)} faster than the script as written"
    if tuning.allowed:
        return f"{gain}. It changes results, as you allowed, and its loss curve follows the script's."
    if tuning.check and UPDATES in tuning.check.not_checked:
        return f"{gain}. Its weight updates were not checked: {tuning.check.not_checked[UPDATES]}."
    return f"{gain}, and keeps the numbers."
