"""Tries each finding's cheap remedy, and marks the finding proven, refuted or untested."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ampdoctor.changes import describe
from ampdoctor.measure import stats
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.record.numbers import Check
from ampdoctor.record.results import Finding, Proof, Trial
from ampdoctor.record.setting import Setting, SourceEdit
from ampdoctor.rules import RULES
from ampdoctor.rules.rule import WORTHWHILE, Attempt, Cure
from ampdoctor.rules.wording import times

EditCheck = Callable[[Setting, SourceEdit], Check]

_MOST_FINDINGS = 4
_SECONDS_TO_RETIME, _SECONDS_A_TRIAL = 3.0, 4.0
# A trial whose interval reaches this far above a worthwhile gain has shown nothing either way.
_NOISY_RATIO = 1.1
# A cause that holds this much of the step is the answer, even with no remedy.
_DOMINANT = 2.0
_HIDDEN = "the wait for input would hide its gain"
_NO_BUDGET = "no budget was left to try it"


@dataclass
class Prover:
    """A remedy with the setting of one of `measured` reuses that timing."""

    timer: Timer
    subject: Timing
    measured: list[Timing]
    check_edit: EditCheck
    kept_edits: Sequence[SourceEdit] = ()  # `tune` recommends these, so their findings are tried whatever the budget
    _references: list[Timing] = field(default_factory=list)

    def prove(self, findings: list[Finding], seconds: float) -> Iterator[list[Finding]]:
        """Yields the findings after each trial. The default budget stretches until one finding is proven."""
        pool, findings = self.timer.pool, list(findings)
        deadline = pool.clock() + seconds
        timed = _proven_by_timing(findings)
        for index in timed[:_MOST_FINDINGS]:
            if _is_hidden(findings[index], findings):
                reason = f"{describe(findings[index].trials[0].change)}: {_HIDDEN}"
                findings[index] = replace(findings[index], untested_because=reason)
                yield list(findings)
                continue
            is_unfinished = False  # a better remedy found no budget
            for trial in findings[index].trials:
                if findings[index].status != "untested":
                    break
                may_overrun = pool.options.budget is None and not any(
                    findings[at].proof or (findings[at].bound or 0) > _DOMINANT for at in timed
                )
                may_overrun = may_overrun or any(edit in self.kept_edits for edit in trial.change.edits)
                left = _SECONDS_A_TRIAL + _SECONDS_TO_RETIME if may_overrun else deadline - pool.clock()
                tried = self._timed(trial, left)
                findings[index] = self._after(findings[index], trial, tried, left, is_unfinished)
                is_unfinished = is_unfinished or not (tried.blocks or tried.error)
                yield list(findings)

    def to_time(self, findings: list[Finding]) -> list[Timing]:
        """What `prove` may time, in its order."""
        timed = [findings[index] for index in _proven_by_timing(findings)[:_MOST_FINDINGS]]
        trials = [trial for each in timed if not _is_hidden(each, findings) for trial in each.trials]
        return [tried for tried in map(self._untimed, trials) if not self._earlier(tried)]

    def _base_of(self, trial: Trial) -> Timing:
        """A remedy that is tried in another precision must not get the credit for that precision's gain."""
        change = trial.change
        alone = self._earlier(Timing("", Setting(change.precision))) if change.precision and change.remedies else None
        return alone if alone and alone.ran else self.subject

    def _untimed(self, trial: Trial) -> Timing:
        return Timing(describe(trial.change), self.subject.setting.changed(trial.change))

    def _earlier(self, tried: Timing) -> Timing | None:
        alike = (each for each in self.measured if each.setting.key == tried.setting.key)
        return next((each for each in alike if each.blocks or each.error), None)

    def _timed(self, trial: Trial, seconds: float) -> Timing:
        tried = self._untimed(trial)
        if (earlier := self._earlier(tried)) or seconds <= 0:
            return earlier or tried
        # Where it can be, the subject is timed again beside it, so that both see the same process.
        base = self._base_of(trial)
        beside = self.timer.pool.can_share(tried, base)
        looks = [min(_SECONDS_A_TRIAL, seconds), *[_SECONDS_TO_RETIME] * (seconds > _SECONDS_A_TRIAL)]
        race = self.timer.race(tried, base.anew() if beside else base, looks, beside)
        self._references.append(race.reference)
        self.measured = [*self.measured, race.challenger]
        return race.challenger

    def _after(self, finding: Finding, trial: Trial, tried: Timing, seconds: float, is_unfinished: bool) -> Finding:
        subject, remedy = self._base_of(trial), describe(trial.change)
        if not tried.ran:
            return replace(
                finding, untested_because=finding.untested_because or f"{remedy}: {tried.error or _NO_BUDGET}"
            )
        alike = [
            each for each in (subject, *self.measured, *self._references) if each.setting.key == subject.setting.key
        ]
        if any(each is tried for each in alike):
            return replace(finding, untested_because=f"{remedy}: the script already runs that way")
        retiming_s = min(_SECONDS_TO_RETIME, seconds - _SECONDS_A_TRIAL)
        outside_ratio = self.timer.outside_ratio(tried)  # while its process still runs
        reference = _nearest(alike, tried) or self.timer.surer_reference(subject, tried, retiming_s)
        judged = _judged(finding, trial, tried, reference, subject.step_ms, is_unfinished)
        if judged.proof:
            judged = replace(judged, proof=replace(judged.proof, outside_ratio=outside_ratio))
        for edit in trial.change.edits if judged.proof else ():
            check = self.check_edit(subject.setting, edit)
            if not check.passed:
                pace = "faster" if tried.step_ms < reference.step_ms else "about as fast"
                return replace(finding, untested_because=f"{remedy}: it is {pace}, but in the twin run {check.reason}")
            judged = replace(
                judged, proof=judged.proof and replace(judged.proof, check=check), advice=edit.by_hand or judged.advice
            )
        return judged


def _proven_by_timing(findings: list[Finding]) -> list[int]:
    """The places of those whose cure is a faster step."""
    return [index for index, finding in enumerate(findings) if RULES[finding.rule].cure is Cure.TIMING]


def _is_hidden(finding: Finding, findings: list[Finding]) -> bool:
    """While workers set the pace, a faster step only waits longer, and a trial would seem to rule the cause out."""
    is_paced = any(each.sets_pace and each.status != "refuted" for each in findings)
    return is_paced and bool(finding.trials) and finding.severity == "slow" and not finding.sets_pace


def _nearest(references: list[Timing], tried: Timing) -> Timing | None:
    """The one that was timed closest to `tried` in the same process."""
    distances = [
        (abs(block.round - first.round), number)
        for first in tried.blocks[:1]
        for number, reference in enumerate(references)
        for block in reference.blocks
        if block.launch == first.launch
    ]
    return references[min(distances)[1]] if distances else None


def _judged(
    finding: Finding, trial: Trial, tried: Timing, reference: Timing, step_ms: float, better_is_untried: bool
) -> Finding:
    remedy = describe(trial.change)
    if not tried.finite and reference.finite:
        return replace(finding, untested_because=f"{remedy}: the outputs are not finite")
    comparison = stats.compare(reference.blocks, tried.blocks)
    saving = step_ms * (1 - 1 / comparison.speedup)
    cures = RULES[finding.rule].is_cured(Attempt(reference.blocks, tried.blocks, comparison))
    if cures and 0 < saving <= trial.unrelated_ms:
        reason = f"the step is {comparison.speedup:.2f}x faster, but it could gain that without this cause too"
        return replace(
            finding, doubted=not (better_is_untried or trial.is_partial), untested_because=f"{remedy}: {reason}"
        )
    if cures and trial.is_bound:
        return replace(
            finding,
            doubted=False,
            advice=(finding.doubted and trial.advice) or finding.advice,
            bound=comparison.speedup,
            cost_ms=saving,
            evidence=[
                *finding.evidence,
                f"With {remedy} the step is {times(comparison.speedup)} faster, the most that a remedy can gain.",
            ],
        )
    if cures:
        proof = Proof(comparison.speedup, comparison.interval, step_ms / comparison.speedup, trial.change, remedy)
        cost_ms, finding = _proven_cost(finding, trial, saving), replace(finding, advice=trial.advice or finding.advice)
        return replace(finding, status="proven", doubted=False, untested_because=None, proof=proof, cost_ms=cost_ms)
    if finding.severity == "wrong":
        return replace(finding, untested_because=f"{remedy}: it did not cure this")
    if comparison.interval is None or comparison.interval[1] > _NOISY_RATIO * WORTHWHILE:
        return replace(finding, untested_because=f"{remedy}: the timings were too noisy to tell")
    most = comparison.interval[1]
    gained = "gained under 5%" if most <= WORTHWHILE else f"gained at most {math.ceil(100 * (most - 1))}%"
    if trial.decisive:
        return replace(finding, status="refuted", untested_because=f"{remedy} {gained}")
    if better_is_untried or (trial.is_partial and finding.untested_because):
        return finding
    return replace(finding, doubted=not trial.is_partial, untested_because=f"{remedy}: it {gained}")


def _proven_cost(finding: Finding, trial: Trial, saving: float) -> float:
    """A broad remedy may also gain what belongs to other findings, and a second choice only some of this one's."""
    if trial.decisive or finding.severity == "wrong":
        return max(0.0, saving)
    is_fair = trial is finding.trials[0] or saving >= finding.cost_ms / 2
    return min(saving, finding.cost_ms) if is_fair else finding.cost_ms
