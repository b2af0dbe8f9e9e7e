"""What is known of a running script, and the record that is made of it."""

from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from ampdoctor.diagnosis import claims
from ampdoctor.diagnosis.judge import add_notes, judge, warn_of_edits
from ampdoctor.diagnosis.verdict import UNPROVEN, live_verdict
from ampdoctor.hardware.devices import preferred_half
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.measure.twin.judge import Judge
from ampdoctor.measure.variants import Variants
from ampdoctor.process import refusals
from ampdoctor.process.pool import ProcessPool
from ampdoctor.record.environment import Environment
from ampdoctor.record.numbers import Numbers, Overflow
from ampdoctor.record.profile import HALF, Device
from ampdoctor.record.results import Finding, Note, Rank
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.rules import RULES, ranked


@dataclass(frozen=True)
class Examination:
    """Each stage gives a fuller one, so that an interruption leaves all that was learned before it."""

    timer: Timer
    device: Device
    environment: Environment
    script: Script
    variants: Variants
    stopped_because: str | None = None
    overflow: Overflow | None = None
    numbers: Numbers | None = None
    ranks: list[Rank] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)  # by topic
    findings: list[Finding] | None = None
    checking_s: float = 0.0

    @property
    def subject_name(self) -> str:
        """The variant that the findings are about."""
        if self.script.half:
            return AS_WRITTEN
        candidates = sorted(HALF, key=lambda name: name != preferred_half(self.device))
        return next((name for name in candidates if self.variants[name].error is None), AS_WRITTEN)

    @property
    def subject(self) -> Timing:
        return self.variants[self.subject_name]

    def twin_judge(self, curve_s: float = 0.0) -> Judge:
        written = self.variants[AS_WRITTEN]
        return Judge(self.timer.pool, written.step_s or 1.0, curve_s, not written.finite, self.script.scaler)

    def judged(self) -> Record:
        """A record of the measurements, with what the rules make of them."""
        record = Record(command="run", environment=self.environment, script=self.script, subject=self.subject_name)
        record.variants, record.ranks = self.variants.for_record(self.device.kind == "cpu"), self.ranks
        record.checking_s = self.checking_s
        record.stopped_because, record.numbers = self.stopped_because, self.numbers
        if subject := record.variant(record.subject):
            subject.overflow = self.overflow
        judge(record)
        if self.findings is not None:
            record.findings = [structs.replace(finding) for finding in self.findings]
        return record


def record_of(examined: Examination | None, pool: ProcessPool, interrupted: bool = False) -> Record:
    measuring_s = pool.clock() + (examined.checking_s if examined else 0.0)
    pool.release()
    record = examined.judged() if examined else Record(command="run")
    record.target, record.folder, record.log = pool.target.shown, str(Path.cwd()), str(pool.log)
    record.measuring_s, record.start_up_s = measuring_s, pool.start_up_s
    notes = pool.notes
    if examined is not None:
        obstacles = examined.timer.edit_obstacles
        record.script = structs.replace(examined.script, edit_obstacles=examined.script.edit_obstacles | obstacles)
        record.script.job_steps = None if pool.changes_at else record.script.job_steps
        warn_of_edits(record.findings, obstacles)
        notes |= examined.timer.notes | examined.notes
        if (written := examined.variants[AS_WRITTEN]).error and written.blocks:
            notes["crash"] = f"As written, the script failed later on: {written.error}"
    _sort_findings(record)
    record.notes += [Note(topic, text) for topic, text in notes.items()]
    add_notes(record)
    if pool.is_sandboxed:
        record.protection = pool.sandbox.protection
        record.notes.append(Note("protection", refusals.describe(pool.sandbox)))
    record.verdict = live_verdict(record)
    if interrupted:
        record.interrupted, record.stopped_because = True, "it was interrupted"
    return record


def _sort_findings(record: Record) -> None:
    findings = [finding for finding in record.findings if finding.proof or not finding.needs_proof]
    unpriced = [f for f in findings if RULES[f.rule].needs_cost and f.status == "untested" and not f.cost_ms]
    # Such a rule would otherwise be the answer to anything.
    in_vain = [finding for finding in findings if finding.doubted and RULES[finding.rule].is_residual]
    record.refuted = list(filter(claims.is_ruled_out, findings))
    record.notes += [Note(finding.rule, f"{finding.summary} Its cost was not measured.") for finding in unpriced]
    record.notes += [
        Note(UNPROVEN, " ".join([each.summary, *each.evidence[:1], f"Not proven by {each.untested_because}."]))
        for each in in_vain
    ]
    record.findings = ranked([finding for finding in findings if finding not in (*record.refuted, *unpriced, *in_vain)])
