"""The whole of `tune`: diagnose, search, confirm in a fresh process, and write the result down."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from ampdoctor.changes import describe, specs_of
from ampdoctor.diagnosis import claims
from ampdoctor.diagnosis.verdict import what_is_wrong
from ampdoctor.errors import BadInput, OutOfMemory, ScriptFailed
from ampdoctor.measure import stats
from ampdoctor.measure.proof import Prover
from ampdoctor.measure.timings import Timing
from ampdoctor.process.events import carry_out
from ampdoctor.process.pool import Launcher, Options, ProcessPool
from ampdoctor.process.target import Target
from ampdoctor.record.results import Edited, Ingredient, Note, Tuning
from ampdoctor.record.run import Record, write_file
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.rules.wording import size
from ampdoctor.tuning.curve import compare_curves
from ampdoctor.tuning.memory_limit import MemoryLimit
from ampdoctor.tuning.patch import write_patch
from ampdoctor.tuning.recipe import recipe_text
from ampdoctor.tuning.search import Search
from ampdoctor.tuning.source_edits import try_edits
from ampdoctor.tuning.usage import measure_usage
from ampdoctor.tuning.verdict import edits_verdict, larger_edit, recipe_verdict
from ampdoctor.workflows import run
from ampdoctor.workflows.examination import Examination, record_of
from ampdoctor.workflows.out_of_memory import Fitted, diagnose_out_of_memory

_TUNED = ("torch", "jax", "keras")
_CONFIRMING_S = _PROVING_S = 8.0
_SHORTEST_CONFIRMING_S, _CONFIRMED_WITHIN = 3.0, 0.05
# One run of a loss curve may take this share of the budget.
_CURVE_SHARE = 0.05


@dataclass(frozen=True)
class TuneOptions:
    budget: float
    recipe: Path
    patch: Path | None
    curve_steps: int
    allowed: tuple[str, ...] = ()
    limit_mb: float | None = None


@dataclass(frozen=True)
class _Progress:
    examined: Examination
    search: Search | None = None
    tuning: Tuning | None = None
    edited: Edited | None = None


def tune_script(
    target: Target, folder: Path, options: Options, wanted: TuneOptions, launcher: Launcher | None = None
) -> Record | None:
    """None on a node that only follows another's lead."""
    is_short = wanted.budget < 4 * run.DEFAULT_BUDGET_S
    # The findings are proven afterwards, mostly with the search's own timings.
    options = replace(options, budget=wanted.budget / 3 if is_short else None, prove=False)
    with ProcessPool(target, folder, options, launcher) as pool:
        try:
            outcome = carry_out(lambda: _stages(pool, wanted), pool)
        except OutOfMemory as error:
            return _recipe_that_fits(diagnose_out_of_memory(pool, error, wanted.limit_mb or math.inf), folder, wanted)
        if outcome is None:
            return None
        reached = outcome.latest
        record = record_of(reached.examined if reached else None, pool, outcome.interrupted)
    search, tuning, edited = (reached.search, reached.tuning, reached.edited) if reached else (None, None, None)
    record.command, record.recipe, record.edited = "tune", tuning, edited
    if search is not None:
        ingredients, edits = tuning.ingredients if tuning else [], edited.edits if edited else []
        record.candidates = search.log.final(ingredients, edits, record.interrupted)
    if tuning is not None:
        _write_recipe(record, tuning, [folder / "recipe.toml", wanted.recipe])
    wrong = what_is_wrong(record) if tuning and not any(each.speedup is None for each in tuning.ingredients) else None
    record.verdict = _verdict(record, search) + (f" {wrong} See finding 1." if wrong else "")
    return record


def _recipe_that_fits(fitted: Fitted, folder: Path, wanted: TuneOptions) -> Record:
    record, timing = fitted.record, fitted.timing
    record.command = "tune"
    if timing is not None:
        record.recipe = Tuning(None, None, timing.setting, timing.step_ms, None, peak_mb=fitted.peak_mb)
        if wanted.patch:
            record.notes.append(Note("patch", "No patch was written, since no twin run could check it."))
        record.verdict += " No twin run has checked that, since there is no run to compare it with."
        _write_recipe(record, record.recipe, [folder / "recipe.toml", wanted.recipe])
    return record


def _verdict(record: Record, search: Search | None) -> str:
    tuning, edited = record.recipe, record.edited
    if tuning is None and edited is None:
        return f"{_why_no_recipe(record, search)} {record.verdict}"
    if tuning is None:
        assert edited is not None
        job = claims.for_the_job(record.script, edited.step_ms * edited.speedup, edited.step_ms)
        return f"{edits_verdict(edited, False)}{job} No recipe gains without it."
    written_ms = tuning.as_written_ms or tuning.step_ms
    first = recipe_verdict(tuning) + claims.for_the_job(record.script, written_ms, tuning.step_ms, tuning.outside_ratio)
    if edited is not None:
        return f"{first} {edits_verdict(edited, True)}"
    return first + larger_edit(record.findings, written_ms - tuning.step_ms)


def _stages(pool: ProcessPool, wanted: TuneOptions) -> Iterator[_Progress]:
    for examined in run.stages(pool):
        if examined.script.family not in _TUNED:
            raise BadInput(
                f"tune covers PyTorch, JAX and Keras, and this script's step is {examined.script.family}'s. "
                "`ampdoctor run` diagnoses it."
            )
        yield _Progress(examined)
    written, record, timer = examined.variants[AS_WRITTEN], examined.judged(), examined.timer
    if not written.blocks and examined.overflow and record.findings:
        raise ScriptFailed(
            f"The script stops before it can be timed. {record.findings[0].summary}\n"
            "`ampdoctor run` names the line and tries the cures. Make that change, and then tune."
        )
    if not written.blocks:
        raise ScriptFailed(
            f"The script failed as written before it could be timed: {written.error}\n"
            f"Make it run for longer on its own first. Its whole output is in {pool.log}."
        )
    judge = examined.twin_judge(_CURVE_SHARE * wanted.budget)
    confirming_s = min(_CONFIRMING_S, wanted.budget / 8)
    deadline = wanted.budget - confirming_s
    limit = MemoryLimit(timer, wanted.limit_mb) if wanted.limit_mb else None
    search = Search(record, examined.variants, timer, judge, deadline, wanted.allowed, limit)
    yield _Progress(examined, search)
    search.run()
    tuning, best, doubt = _confirm(examined, search, max(_SHORTEST_CONFIRMING_S, confirming_s))
    examined = replace(examined, notes=examined.notes | ({"unconfirmed": doubt} if doubt else {}))
    yield _Progress(examined, search, tuning)
    edited = try_edits(record.findings, best, (tuning and tuning.speedup) or 1.0, timer, judge, search.log)
    yield _Progress(examined, search, tuning, edited)
    prover = Prover(timer, examined.subject, search.measured(), judge.edit, edited.edits if edited else ())
    for findings in prover.prove(record.findings, min(_PROVING_S, wanted.budget - pool.clock())):
        yield _Progress(examined := replace(examined, findings=findings), search, tuning, edited)
    for examined in run.cured(examined, judge):  # noqa: B020
        yield _Progress(examined, search, tuning, edited)
    if tuning and wanted.curve_steps:
        tuning = structs.replace(tuning, curve=compare_curves(judge.runs, tuning.setting, wanted.curve_steps))
        yield _Progress(examined, search, tuning, edited)
    if tuning:
        tuning = structs.replace(tuning, usage=measure_usage(record, best, timer))
        yield _Progress(examined, search, tuning, edited)
    if wanted.patch and (tuning or edited):
        edits, written_ms = edited.edits if edited else [], (tuning and tuning.as_written_ms) or written.step_ms
        said = write_patch(examined.judged(), tuning, edits, written_ms, wanted.patch, timer, judge)
        examined = examined if tuning else replace(examined, notes=examined.notes | {"patch": said})
        yield _Progress(examined, search, tuning and structs.replace(tuning, patch=said), edited)


def _confirm(examined: Examination, search: Search, seconds: float) -> tuple[Tuning | None, Timing, str | None]:
    """The recipe and its timing; or the script's own, and a sentence on why the search's result did not hold."""
    best, pool, original = search.best, examined.timer.pool, examined.variants[AS_WRITTEN]
    if not best.ingredients:
        return None, original, None
    pool.options.progress("Confirming in a fresh process")
    if not pool.several_nodes:
        pool.release()
    race = examined.timer.race(
        Timing("the recipe", search.for_recipe(best.timing.setting)),
        Timing(AS_WRITTEN, original.setting, is_as_written=True),
        [seconds] * 3,
        widest=_CONFIRMED_WITHIN,
    )
    winner, written = race.challenger, race.reference if race.reference.blocks else original
    if not (winner.ran and winner.finite):
        return (
            None,
            original,
            f"{describe(winner.setting)} failed in a fresh process: {winner.error or 'it gave NaN or infinity'}",
        )
    if search.limit and not search.limit.fits(winner):
        return None, original, f"{describe(winner.setting)} did not fit in a fresh process."
    comparison = stats.compare(written.blocks, winner.blocks)
    if comparison.verdict != "faster" and all(each.speedup for each in best.ingredients):
        return None, original, f"{describe(winner.setting)} was no faster in a fresh process."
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
        _adding_up(best.ingredients, comparison.speedup),
        start_up_s,
        math.ceil(1000 * start_up_s / saved_ms) if comparison.verdict == "faster" and saved_ms > 0 else 0,
        best.check,
        allowed=[spec.allowance for spec in specs_of(winner.setting) if spec.allowance],
        peak_mb=(search.limit.peak_mb(winner) if search.limit else None),
        outside_ratio=examined.timer.outside.ratio(winner),
    )
    return tuning, winner, None


def _adding_up(ingredients: list[Ingredient], speedup: float) -> list[Ingredient]:
    """Each gain was measured on another base, at another time. Fitted, they multiply to the confirmed one."""
    gains = [math.log(each.speedup) for each in ingredients if each.speedup]
    if len(gains) < len(ingredients) or not any(gains):
        return ingredients
    excess = (math.log(speedup) - sum(gains)) / sum(map(abs, gains))
    pairs = zip(ingredients, gains, strict=True)
    return [structs.replace(each, speedup=math.exp(gain + excess * abs(gain))) for each, gain in pairs]


def _write_recipe(record: Record, tuning: Tuning, paths: list[Path]) -> None:
    assert record.environment is not None and record.script is not None
    for path in paths:
        try:
            write_file(path, recipe_text(tuning, record.environment, record.script))
            tuning.path = str(path)
        except BadInput as error:
            record.notes.append(Note("unwritten", str(error)))


def _why_no_recipe(record: Record, search: Search | None) -> str:
    if record.interrupted or search is None:
        return "The search was interrupted before a recipe was confirmed."
    if search.limit and not search.best.ingredients and not search.limit.has_fitted(search.best.timing):
        return f"No recipe: no setting that was tried, and passed its twin run, fits in {size(search.limit.mb)}."
    if search.best.ingredients:
        return "No recipe: what the search found did not hold in a fresh process."
    if any(each.fate == "rejected" for each in record.candidates):
        return "No recipe: what was faster did not pass its twin run."
    if search.log.left_open:
        return "Nothing beats the script as written so far; a larger --budget may find more."
    return "Nothing beats the script as written."
