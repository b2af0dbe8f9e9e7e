"""The whole of `tune`: diagnose, search, confirm in a fresh process, and write the result down."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from ampdoctor.changes import describe, specs_of
from ampdoctor.errors import BadInput, ScriptFailed
from ampdoctor.measure import stats
from ampdoctor.measure.proof import prove
from ampdoctor.measure.timings import Timing
from ampdoctor.process.events import carry_out
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.process.target import Target
from ampdoctor.record.results import Note, Tuning
from ampdoctor.record.run import Record, write_file
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.tune.curve import compare_curves
from ampdoctor.tune.patch import write_patch
from ampdoctor.tune.recipe import recipe_text
from ampdoctor.tune.safety import Judge
from ampdoctor.tune.search import Search
from ampdoctor.tune.verdict import larger_edit, recipe_verdict
from ampdoctor.workflows import run
from ampdoctor.workflows.examination import Examination, record_of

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


@dataclass(frozen=True)
class _Progress:
    examined: Examination
    search: Search | None = None
    tuning: Tuning | None = None


def tune_script(target: Target, folder: Path, options: Options, wanted: TuneOptions) -> Record | None:
    """None on a node that only follows another's lead."""
    is_short = wanted.budget < 4 * run.DEFAULT_BUDGET_S
    # The findings are proven afterwards, mostly with the search's own timings.
    options = replace(options, budget=wanted.budget / 3 if is_short else None, prove=False)
    with ProcessPool(target, folder, options) as pool:
        outcome = carry_out(lambda: _stages(pool, wanted), pool)
        if outcome is None:
            return None
        reached = outcome.latest
        record = record_of(reached.examined if reached else None, pool, outcome.interrupted)
    search, tuning = (reached.search, reached.tuning) if reached else (None, None)
    record.command, record.candidates, record.recipe = "tune", search.log.candidates if search else [], tuning
    if tuning is None:
        record.verdict = f"{_why_no_recipe(record, search)} {record.verdict}"
    else:
        _write_recipe(record, tuning, [folder / "recipe.toml", wanted.recipe])
        record.verdict = recipe_verdict(tuning) + larger_edit(record.findings, tuning.as_written_ms - tuning.step_ms)
    return record


def _stages(pool: ProcessPool, wanted: TuneOptions) -> Iterator[_Progress]:
    for examined in run.stages(pool):
        yield _Progress(examined)
    written, record = examined.variants[AS_WRITTEN], examined.judged()
    if not written.blocks:
        raise ScriptFailed(
            f"The script failed as written before it could be timed: {written.error}\n"
            f"Make it run for longer on its own first. Its whole output is in {pool.log}."
        )
    curve_s, deadline = _CURVE_SHARE * wanted.budget, wanted.budget - min(_CONFIRMING_S, wanted.budget / 8)
    judge = Judge(pool, written.step_ms / 1000, curve_s, not written.finite, examined.script.scaler)
    search = Search(record, examined.variants, examined.timer, judge, deadline, wanted.allowed)
    yield _Progress(examined, search)
    search.run()
    tuning, doubt = _confirm(examined, search)
    examined = replace(examined, notes=examined.notes | ({"unconfirmed": doubt} if doubt else {}))
    yield _Progress(examined, search, tuning)
    seconds = min(_PROVING_S, wanted.budget - pool.clock())
    for findings in prove(record.findings, examined.timer, examined.subject, search.measured(), seconds):
        yield _Progress(examined := replace(examined, findings=findings), search, tuning)
    if tuning and wanted.curve_steps:
        tuning = structs.replace(tuning, curve=compare_curves(judge.runs, tuning.setting, wanted.curve_steps))
        yield _Progress(examined, search, tuning)
    if tuning and wanted.patch:
        said = write_patch(examined.judged(), tuning, wanted.patch, examined.timer, judge)
        yield _Progress(examined, search, structs.replace(tuning, patch=said))


def _confirm(examined: Examination, search: Search) -> tuple[Tuning | None, str | None]:
    """The recipe, or a sentence on why the search's result did not hold."""
    best, pool = search.best, examined.timer.pool
    if not best.ingredients:
        return None, None
    pool.options.progress("Confirming in a fresh process")
    if not pool.several_nodes:
        pool.release()
    original = examined.variants[AS_WRITTEN]
    race = examined.timer.race(
        Timing("the recipe", search.for_recipe(best.timing.setting)),
        Timing(AS_WRITTEN, original.setting, is_as_written=True),
        [_CONFIRMING_S] * 3,
        widest=_CONFIRMED_WITHIN,
    )
    winner, written = race.challenger, race.reference if race.reference.blocks else original
    if not (winner.ran and winner.finite):
        return None, f"{describe(winner.setting)} failed in a fresh process: {winner.error}"
    comparison = stats.compare(written.blocks, winner.blocks)
    if comparison.verdict != "faster" and all(each.speedup for each in best.ingredients):
        return None, f"{describe(winner.setting)} was no faster in a fresh process."
    # By now the compiler's cache is warm, so the first measurement of each start-up counts too.
    start_up_s = max(
        [max(0.0, (winner.warm_up_ms or 0) - (written.warm_up_ms or 0)) / 1000]
        + [each.start_up_s for each in best.ingredients]
    )
    saved_ms = written.step_ms - winner.step_ms
    tuning = Tuning(
        comparison.speedup,
        None,
        winner.setting,
        winner.step_ms,
        written.step_ms,
        comparison.interval,
        best.ingredients,
        start_up_s,
        math.ceil(1000 * start_up_s / saved_ms) if comparison.verdict == "faster" and saved_ms > 0 else 0,
        best.check,
        allowed=[spec.allowance for spec in specs_of(winner.setting) if spec.allowance],
    )
    return tuning, None


def _write_recipe(record: Record, tuning: Tuning, paths: list[Path]) -> None:
    assert record.environment is not None
    for path in paths:
        try:
            write_file(path, recipe_text(tuning, record.environment))
            tuning.path = str(path)
        except BadInput as error:
            record.notes.append(Note("unwritten", str(error)))


def _why_no_recipe(record: Record, search: Search | None) -> str:
    if record.interrupted or search is None:
        return "The search was interrupted before a recipe was confirmed."
    if search.best.ingredients:
        return "No recipe: what the search found did not hold in a fresh process."
    if any(each.fate == "rejected" for each in record.candidates):
        return "No recipe: what was faster did not pass its twin run."
    if search.log.left_open:
        return "Nothing beats the script as written so far; a larger --budget may find more."
    return "Nothing beats the script as written."
