"""The stage of `run` that examines the values: it inspects a step, hunts an overflow, and compares with fp32."""

from dataclasses import replace

from msgspec import structs

from ampdoctor.measure.following import BOTH_PASSES, Followed, first_cause, follow
from ampdoctor.measure.twin.judge import Judge
from ampdoctor.probe import wire
from ampdoctor.process.failures import Mishap
from ampdoctor.record.numbers import Inspection, Numbers, Overflow
from ampdoctor.record.replies import saved_as
from ampdoctor.record.results import keeps_skipping
from ampdoctor.record.setting import Setting
from ampdoctor.rules.numbers.overflow_risk import WORTH_FOLLOWING
from ampdoctor.workflows.examination import Examination

# A run from the start gets this long to fail again, or only to show a trend.
_HUNTING_S, _TREND_S = 40.0, 6.0
_TIMES_AS_FAR, _QUICK_S = 10, 2.0
_FEWEST_STEPS, _ENDLESS = 60, 10**9
# Past the first updates, which a GradScaler skips.
_EARLY_STEP = 12
_AROUND_FAILURE = 10
_STAYS_HALF = "its half precision cannot be switched off"


def inspect_values(examined: Examination) -> Examination:
    """In the process that was timed, whose model has trained for longest."""
    subject, timer = examined.subject, examined.timer
    if not subject.blocks:
        return examined
    timer.pool.options.progress(f"Inspecting the values of {subject.name}")
    overflow = None
    may_have_half_statistics = examined.script.casts_weights and examined.script.family == "torch"
    if not subject.finite or may_have_half_statistics or any(block.skipped for block in subject.blocks):
        found = [reply.first for reply in timer.ask(subject, wire.CheckFinite(True)).replies if reply.first]
        overflow = structs.replace(saved_as(found[0], Overflow), step=None) if found else None
    replies = timer.ask(subject, wire.Inspect(errors=True)).replies if examined.script.half else []
    variants = examined.variants.updated([replace(subject, finite=subject.finite and overflow is None)])
    latest = saved_as(replies[0], Inspection) if replies else None
    return replace(examined, variants=variants, overflow=overflow, numbers=Numbers(latest))


def follow_values(examined: Examination) -> Examination:
    subject, pool, numbers = examined.subject, examined.timer.pool, examined.numbers
    mishap = _first_mishap(examined)
    if pool.several_nodes or not (numbers or mishap):
        return examined
    numbers = numbers or Numbers()  # the script may have stopped before it could be timed
    nearest = numbers.latest and numbers.latest.nearest_limit
    may_pass_over = pool.changes_at or any(block.passed_over for block in subject.blocks)
    if may_pass_over and (overflow := _in_batch_passed_over(examined)):
        return replace(examined, overflow=overflow, numbers=numbers)
    has_broken_losses = any(block.broken_losses for block in subject.blocks)
    if mishap or has_broken_losses or not subject.finite or keeps_skipping(subject.blocks):
        followed = follow(pool, subject.setting, _steps_to_hunt(examined), _HUNTING_S)
    elif nearest and nearest.headroom < WORTH_FOLLOWING:
        followed = follow(pool, subject.setting, _ENDLESS, _TREND_S)
        reach = trend.reaches_limit_at if (trend := followed.trend()) and not followed.overflow else None
        if reach and reach * (subject.step_s or 1.0) < _TREND_S:
            followed = follow(pool, subject.setting, 2 * reach, _HUNTING_S)
    else:
        return examined
    overflow = followed.overflow
    if overflow is None and followed.ending:
        # The script may have stopped at a loss that it never took the gradient of.
        before = max(0, followed.steps - _AROUND_FAILURE)
        overflow = follow(pool, subject.setting, before, _HUNTING_S, BOTH_PASSES, 2 * _AROUND_FAILURE).overflow
    if overflow is None or overflow.step is None:
        notes = examined.notes | (_unexplained(mishap, followed, subject.name) if mishap else {})
        return replace(examined, numbers=structs.replace(numbers, trend=followed.trend()), notes=notes)
    step = overflow.step
    if overflow.place.op is None and examined.script.family == "torch":
        overflow = first_cause(pool, subject.setting, step - 1, step, _HUNTING_S) or overflow
    in_fp32 = follow(pool, Setting("fp32"), 2 * step, _HUNTING_S, wire.Inspect())
    # An infinity may be harmless, and the script stop there for a reason of its own.
    stops_too = followed.overflow is None and in_fp32.ending == followed.ending and in_fp32.steps == followed.steps
    may_have_kept_half = not in_fp32.recasts_all and overflow.place.op is not None
    fails_too = (in_fp32.overflow is not None or stops_too) and not may_have_kept_half
    numbers = structs.replace(numbers, fp32_fails_too=fails_too)
    return replace(examined, overflow=overflow, numbers=numbers)


def _steps_to_hunt(examined: Examination) -> int:
    """With another seed the fault may come much later, so quick steps are followed further."""
    seen, quickly = examined.timer.pool.history.steps_seen, int(_QUICK_S / (examined.subject.step_s or _QUICK_S))
    return max(2 * seen + _FEWEST_STEPS, min(_TIMES_AS_FAR * seen, quickly))


def _in_batch_passed_over(examined: Examination) -> Overflow | None:
    """None for a script whose steps differ in their number of passes for a reason of their own."""
    pool = examined.timer.pool
    followed = follow(pool, examined.subject.setting, _steps_to_hunt(examined), _HUNTING_S, until_passed_over=True)
    step, found = followed.passed_over_in, followed.overflow
    if step is None or (found and found.step and found.step < step):
        return None
    if not (found and found.step == step and found.place.op):
        found = first_cause(pool, examined.subject.setting, step, step, _HUNTING_S)
    # A loss scale that the script keeps by itself passes over batches on purpose.
    if found is None or (found.backward and not found.at_zero):
        return None
    in_fp32 = follow(pool, Setting("fp32"), 2 * step, _HUNTING_S, until_passed_over=True)
    fails_too = in_fp32.recasts_all and (in_fp32.overflow or in_fp32.passed_over_in)
    return None if fails_too else structs.replace(found, passed_over=True)


def _first_mishap(examined: Examination) -> Mishap | None:
    """The subject's own, or that of a variant which ran well later, and so may have got the script's broken weights."""
    half, subject = examined.script.half, examined.subject
    heirs = [each for each in examined.variants.distinct() if half and each.ran and each.finite]
    keys, is_fp16 = {each.setting.key for each in (subject, *heirs)}, (half or subject.name) == "fp16"
    suspects = (each for each in examined.timer.pool.mishaps if each.setting_key in keys)
    return min((each for each in suspects if is_fp16 or not each.is_quiet), key=lambda each: each.step, default=None)


def _unexplained(mishap: Mishap, followed: Followed, name: str) -> dict[str, str]:
    """A note for a mishap that no overflow accounts for, unless a run from the start has got past it."""
    if followed.failure and followed.failure in mishap.what:
        return {"crash": f"Run from its start in {name}, in step {followed.steps:,} {mishap.what}"}
    if followed.steps < mishap.step and not mishap.is_quiet:
        reached = f"A run from the start in {name} got only to step {followed.steps:,}, so the cause is not known."
        return {"crash": f"Near step {mishap.step:,}, {mishap.what}. {reached}"}
    return {}


def compare_with_fp32(examined: Examination, judge: Judge) -> Examination:
    script, subject, pool, numbers = examined.script, examined.subject, examined.timer.pool, examined.numbers
    if numbers is None or not script.half or examined.overflow or not (subject.finite and subject.blocks):
        return examined
    obstacles = {
        "a job on several nodes cannot be started again": pool.several_nodes,
        "the script changes precision as it goes": len(script.phases) > 1,
        _STAYS_HALF: script.fixed_half,
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        return replace(examined, numbers=structs.replace(numbers, not_examined_because=reason))
    found = structs.replace(judge.against_fp32(subject.setting), latest=numbers.latest, trend=numbers.trend)
    if found.differs:
        steps = min(_EARLY_STEP, (pool.lifetime or _ENDLESS) - 2)
        inspections = follow(pool, subject.setting, steps, _HUNTING_S, wire.Inspect(errors=True, deep=True)).inspections
        found.early = next(iter(inspections), None)
    elif examined.variants.is_unswitched("fp32"):
        # A difference would still have been one. That half precision agrees with itself shows nothing.
        found = structs.replace(numbers, not_examined_because=_STAYS_HALF)
    return replace(examined, numbers=found)
