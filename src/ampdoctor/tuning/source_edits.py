"""Tries the findings' source edits on top of the recipe. They belong in the diff, since no recipe holds an edit."""

from ampdoctor.edits.hunks import can_combine
from ampdoctor.measure import stats
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.measure.twin.judge import Judge
from ampdoctor.record.results import Edited, Finding
from ampdoctor.record.setting import Change
from ampdoctor.rules.wording import times
from ampdoctor.tuning.log import SearchLog

_TRY_S = 3.0


def try_edits(
    findings: list[Finding], best: Timing, speedup: float, timer: Timer, judge: Judge, log: SearchLog
) -> Edited | None:
    """`best` has this `speedup` over the script as written."""
    for edit in (
        edit
        for finding in findings
        if finding.kind == "speed"
        for trial in finding.trials
        for edit in trial.change.edits
    ):
        tried = Timing(edit.summary, best.setting.changed(Change(edits=[edit])))
        if not can_combine(tried.setting.edits):
            log.note(tried, "dropped", "not tried: an earlier edit changes the same lines")
            continue
        tried = timer.race(tried, best, [_TRY_S] * 2, beside=False).challenger
        log.timings.append(tried)
        if not (tried.ran and tried.finite):
            log.note(tried, "failed", f"failed: {tried.error or 'its outputs are not finite'}")
            continue
        comparison = stats.compare(timer.surer_reference(best, tried, _TRY_S).blocks, tried.blocks)
        if comparison.verdict != "faster":
            log.note_no_gain(tried, comparison)
        elif not (check := judge.edit(best.setting, edit)).passed:
            log.reject(tried, check)
        else:
            log.note(tried, "kept", f"kept as an edit: {times(comparison.speedup)}")
            best, speedup = tried, speedup * comparison.speedup
    return Edited(best.setting.edits, best.step_ms, speedup) if best.setting.edits else None
