"""The words that claim something, each with the condition under which a report may use it."""

from typing import get_args

from ampdoctor.record.numbers import UPDATES, Check
from ampdoctor.record.results import Finding, Kind
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.rules.wording import duration, times

# Below this share of the job, the time outside the step changes no claim.
_NOTABLE_SHARE = 0.05
_NOTABLE_SAVING_S = 60


def no_fault(record: Record, gains: bool) -> str:
    """For a record without findings. `gains`: half precision was shown to be faster."""
    missing = [kind for kind in get_args(Kind) if kind not in record.examined]
    if not missing:
        return "Nothing is wrong: the run is healthy." if gains else "No rule finds a fault."
    if record.numbers and record.numbers.differs:
        missing.remove("numbers")
    checked = " or ".join(sorted(record.examined, reverse=True))
    unchecked = f"Its {' and '.join(missing)} {'was' if missing in (['memory'], ['speed']) else 'were'} not examined."
    return f"No rule finds a fault in its {checked}.{f' {unchecked}' if missing else ''}" if checked else unchecked


def unexplained_difference(record: Record, name: str) -> str:
    """Begins a first line that has no numbers finding, since it matters more than speed."""
    if not (record.numbers and record.numbers.differs and record.numbers.twin):
        return ""
    return f"{name} does not follow fp32: {record.numbers.twin.reason}, and no rule explains that. "


def about_training(record: Record) -> str:
    """Ends a first line that has no numbers finding."""
    twin = record.numbers and record.numbers.twin
    if record.numbers and record.numbers.hidden_overflow:
        return " An operator overflows: see the notes."
    return " Its numbers follow fp32's." if twin and twin.passed and record.findings else ""


def is_proven(finding: Finding) -> bool:
    """The change that its advice names was measured, and a source edit also passed its twin run."""
    proof = finding.proof
    if proof is None:
        return False
    return not (proof.change and proof.change.edits) or bool(proof.check and proof.check.passed)


def is_ruled_out(finding: Finding) -> bool:
    """Only a trial that ran beside a different setting, and would have removed the whole cause, refutes."""
    return finding.status == "refuted" and any(trial.decisive for trial in finding.trials)


def about_numbers(check: Check | None) -> str:
    """Ends a sentence on a gain."""
    if check is None or not check.passed:
        return ". Its numbers were not checked."
    if UPDATES in check.not_checked:
        return f". Its weight updates were not checked: {check.not_checked[UPDATES]}."
    return ", and keeps the numbers."


def outside_share(script: Script | None, step_ms: float) -> float | None:
    """Of the job's time, where it is notable."""
    outside_ms = (script and script.outside_ms) or 0.0
    share = outside_ms / (outside_ms + step_ms)
    return share if share >= _NOTABLE_SHARE else None


def for_the_job(script: Script | None, before_ms: float, after_ms: float) -> str:
    """Follows every gain in a first line, since a faster step need not make the job as much faster."""
    text = ""
    if after_ms >= before_ms:
        return text
    if share := outside_share(script, before_ms):
        gain = 1 / (share + (1 - share) * after_ms / before_ms)
        text = f" The job gains about {times(gain)}, since {share:.0%} of its time lies outside the step."
    saved_s = ((script and script.job_steps) or 0) * (before_ms - after_ms) / 1000
    if script and saved_s >= _NOTABLE_SAVING_S:
        text += f" That saves about {duration(saved_s)} over its {script.job_steps:,} steps."
    return text
