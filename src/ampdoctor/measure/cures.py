"""Tries the remedies of numbers and memory findings, whose cure is not a faster step."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from ampdoctor.changes import describe, specs_of
from ampdoctor.frameworks import words_for
from ampdoctor.measure import stats
from ampdoctor.measure.following import first_cause, follow
from ampdoctor.measure.memory import memory_after_trials
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.measure.twin.judge import Judge
from ampdoctor.probe import wire
from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.numbers import Check, Numbers, Overflow
from ampdoctor.record.results import Finding, Proof, Trial
from ampdoctor.record.run import Record
from ampdoctor.record.setting import Setting
from ampdoctor.rules import RULES
from ampdoctor.rules.numbers.common import lead_up_in_fp32
from ampdoctor.rules.numbers.lost_updates import loses_average
from ampdoctor.rules.rule import Cure

_TIMING_S, _LONGEST_FOLLOWING_S = 1.5, 60.0
# A cure for an overflow runs this much further than the step that failed.
_TIMES_AS_FAR, _STEPS_FURTHER = 1.5, 20
_INSPECTIONS, _ENDLESS = 3, 10**9
_STEPS_PAST_ZERO, _PAST_ZERO_S, _UNTIMED_STEP_S = 300, 3.0, 0.05
_MOST_CAUSES = 3
_SMALLEST_SAVING = 0.1
_NOT_AGAIN = "the fault did not come again in a run from the start, so no cure can be shown"


@dataclass
class Cures:
    timer: Timer
    judge: Judge
    subject: Timing
    record: Record

    def prove(self, findings: list[Finding]) -> Iterator[list[Finding]]:
        by_rule = {finding.rule: finding for finding in findings}
        for finding in findings:
            rule = RULES[finding.rule]
            if rule.cure is Cure.LESS_MEMORY and (shared := self._cured_with_speed(finding, findings)):
                by_rule[rule.name] = shared
                yield list(by_rule.values())
            for trial in finding.trials if rule.cure is not Cure.TIMING and rule.name in by_rule else ():
                if by_rule[rule.name].status == "untested":
                    by_rule[rule.name] = tried = self._tried(by_rule[rule.name], trial)
                    for symptom in rule.supersedes if tried.needs_proof and tried.proof else ():
                        by_rule.pop(symptom, None)
                    yield list(by_rule.values())

    def _tried(self, finding: Finding, trial: Trial) -> Finding:
        tried, cure = self._timing_of(trial), RULES[finding.rule].cure
        if cure is Cure.LESS_MEMORY:
            return self._with_less_memory(finding, trial, tried)
        if cure is not Cure.STAYS_FINITE:
            check = self._learns_as_fp32(tried.setting)
        elif finding.needs_proof:
            check = self._makes_no_infinity(tried.setting)
        else:
            trial, check = self._widened_until_finite(trial)
            tried = self._timing_of(trial)
        if not check.passed:
            return replace(finding, untested_because=f"{tried.name}: {check.reason}")
        return _proven(finding, trial, replace(self._timed(tried, trial), check=check))

    def _timing_of(self, trial: Trial) -> Timing:
        return Timing(trial.label or describe(trial.change), self.subject.setting.changed(trial.change))

    def _cured_with_speed(self, finding: Finding, findings: list[Finding]) -> Finding | None:
        """An edit of the very line that holds the memory may cure both, and unlike recomputing it costs no time."""
        lines = {(place.file, place.line) for place in finding.where[:1]}
        for other in findings:
            proof, change = other.proof, other.proof and other.proof.change
            is_same_line = any((place.file, place.line) in lines for place in other.where[:1])
            if other.kind == "speed" and proof and change and change.edits and is_same_line:
                before, after = self._memories(Timing(proof.summary, self.subject.setting.changed(change)))
                if before and after and _saves_enough(before, after):
                    cured = _proven(finding, Trial(change, advice=other.advice), replace(proof, peak_mb=after.peak_mb))
                    return replace(cured, cost_mb=before.peak_mb - after.peak_mb)
        return None

    def _memories(self, tried: Timing) -> tuple[MemoryUse | None, MemoryUse | None]:
        subject = self.record.variant(self.record.subject)
        before = subject.memory if subject else None
        if before and self.timer.batches_vary:
            before = memory_after_trials(self.timer, self.subject)  # its batch has gone since
        return before, memory_after_trials(self.timer, tried)

    def _with_less_memory(self, finding: Finding, trial: Trial, tried: Timing) -> Finding:
        before, after = self._memories(tried)
        if before is None or after is None:
            return replace(finding, untested_because=f"{tried.name}: it could not run")
        if not _saves_enough(before, after):
            return replace(finding, untested_because=f"{tried.name}: it saved under {_SMALLEST_SAVING:.0%} of the peak")
        proof = replace(self._timed(tried, trial), peak_mb=after.peak_mb)
        return replace(_proven(finding, trial, proof), cost_mb=before.peak_mb - after.peak_mb)

    def _widened_until_finite(self, trial: Trial) -> tuple[Trial, Check]:
        """A loss often has the same fault on several lines, of which only the first has shown so far."""
        subject, words = self.record.variant(self.record.subject), words_for("torch", self.record.script)
        causes = [subject.overflow] if subject and subject.overflow else []
        while True:
            setting = self._timing_of(trial).setting
            check, step = self._stays_finite(setting, causes[-1] if causes else None)
            if step is None or len(causes) == _MOST_CAUSES or trial.change != lead_up_in_fp32(words, causes).change:
                return trial, check
            cause = first_cause(self.timer.pool, setting, step - 1, step, _LONGEST_FOLLOWING_S)
            causes += [replace(cause, passed_over=causes[0].passed_over)] if cause else []
            if (wider := lead_up_in_fp32(words, causes)).change == trial.change:
                return trial, check
            trial = wider

    def _stays_finite(self, setting: Setting, fault: Overflow | None) -> tuple[Check, int | None]:
        """Also gives the step in which it does not."""
        trend = self.record.numbers.trend if self.record.numbers else None
        reached = fault.step if fault else trend.points[-1][0] if trend else None
        if reached is None:
            return Check(False, reason=_NOT_AGAIN), None
        steps = int(_TIMES_AS_FAR * reached) + _STEPS_FURTHER
        if fault and fault.at_zero:  # more digits may only put that off
            steps = max(steps, min(_STEPS_PAST_ZERO, int(_PAST_ZERO_S / (self.subject.step_s or _UNTIMED_STEP_S))))
        followed = follow(self.timer.pool, setting, steps, _LONGEST_FOLLOWING_S)
        reason = followed.failure and f"it failed ({followed.failure})"
        skips_in = followed.passed_over_in if fault and fault.passed_over else None
        if followed.overflow and not followed.recasts_all:
            reason = "only the model could be switched, since the code around it uses tensors in the script's dtype"
        elif followed.overflow:
            reason = f"it is not finite in step {followed.overflow.step} either"
        elif skips_in:
            reason = f"the script still skips a batch, in step {skips_in:,}"
        elif followed.steps <= reached:
            reason = reason or f"it could not be run past step {reached:,}"
        elif 2 * followed.skipped > followed.steps:
            reason = "GradScaler still skips most updates"
        step = followed.overflow.step if followed.overflow else skips_in
        return Check(reason is None, reason=reason, finite_steps=followed.steps), step

    def _makes_no_infinity(self, setting: Setting) -> Check:
        """For an overflow that is hidden, with which a job stays finite anyway."""
        numbers = self.record.numbers or Numbers()
        first = numbers.hidden_overflow
        if first is None or (numbers.early and first is numbers.early.overflow):
            return self._learns_as_fp32(setting)
        reached, pool = numbers.latest.step if numbers.latest else 0, self.timer.pool
        steps = min(reached + _STEPS_FURTHER, (pool.lifetime or _ENDLESS) - _INSPECTIONS - 2)
        followed = follow(pool, setting, steps, _LONGEST_FOLLOWING_S, wire.Inspect(errors=True), _INSPECTIONS)
        if followed.overflow or any(each.leaves_fp16 for each in followed.inspections):
            return Check(False, reason="it still makes an infinity")
        if any(each.is_spoilt for each in followed.inspections):
            return Check(False, reason="its output is still far from fp32's")
        if followed.steps < steps or not followed.inspections:
            return Check(False, reason=f"it could not be run as far as step {reached:,}")
        return Check(True, finite_steps=followed.steps)

    def _learns_as_fp32(self, setting: Setting) -> Check:
        numbers = self.record.numbers
        found = self.judge.against_fp32(setting, is_cure=bool(numbers and numbers.differs))
        if found.twin is None or not found.twin.passed:
            return Check(False, reason=found.not_examined_because or (found.twin.reason if found.twin else None))
        if numbers and loses_average(numbers.latest):
            after = follow(self.timer.pool, setting, 4, _LONGEST_FOLLOWING_S, wire.Inspect()).inspections
            if not after or loses_average(after[-1]):
                return Check(False, reason="the average still loses its updates")
        if self.record.script and self.record.script.stale_casts_at:
            # A twin run is too short for stale weights to show in it.
            after = follow(self.timer.pool, setting, 8, _LONGEST_FOLLOWING_S, wire.Inspect()).inspections
            if not after or after[-1].stale_casts:
                return Check(False, reason="the model still computes with its old weights")
        return found.twin

    def _timed(self, tried: Timing, trial: Trial) -> Proof:
        """What the cure costs."""
        comparison, subject = None, self.subject
        if subject.blocks and not any(spec.slows_the_step for spec in specs_of(trial.change)):
            beside = self.timer.pool.can_share(tried, subject)
            race = self.timer.race(tried, subject.anew() if beside else subject, [_TIMING_S], beside)
            reference = race.reference if beside else self.timer.surer_reference(subject, race.challenger, _TIMING_S)
            comparison = stats.compare(reference.blocks, race.challenger.blocks) if race.comparison else None
        if comparison is None:
            return Proof(None, change=trial.change, summary=tried.name)
        return Proof(
            comparison.speedup, comparison.interval, subject.step_ms / comparison.speedup, trial.change, tried.name
        )


def _saves_enough(before: MemoryUse, after: MemoryUse) -> bool:
    return after.peak_mb <= (1 - _SMALLEST_SAVING) * before.peak_mb


def _proven(finding: Finding, trial: Trial, proof: Proof) -> Finding:
    return replace(finding, status="proven", untested_because=None, proof=proof, advice=trial.advice or finding.advice)
