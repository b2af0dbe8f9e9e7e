"""The words that claim something, each with the condition under which a report may use it."""

from typing import get_args

from ampdoctor.record.numbers import UPDATES, Check
from ampdoctor.record.results import Finding, Kind
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.rules.wording import duration, times

# Below this share of the job, the time outside the step changes no claim.
_NOTABLE_SHARE = 0.05
_NOTABLE_SAVING_S, _NOTABLE_GAIN, _NOTABLE_CHANGE = 60, 1.02, 0.1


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
    follows = twin and twin.passed and twin.steps and record.findings
    return f" Its first {twin.steps} steps follow fp32's numbers." if twin and follows else ""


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
    if check.other_answers and check.other_answers[0]:
        return ". Its rounding changes {} of {} generated texts, though the tokens' scores stay close.".format(
            *check.other_answers
        )
    return ", and keeps the numbers."


def outside_share(script: Script | None, step_ms: float) -> float | None:
    """Of the job's time, where it is notable."""
    outside_ms = (script and script.outside_ms) or 0.0
    share = outside_ms / (outside_ms + step_ms)
    return share if share >= _NOTABLE_SHARE else None


def job_gain(script: Script | None, before_ms: float, after_ms: float, outside_ratio: float | None) -> float:
    share = outside_share(script, before_ms) or 0.0
    return 1 / (share * (outside_ratio or 1.0) + (1 - share) * after_ms / before_ms)


def for_the_job(script: Script | None, before_ms: float, after_ms: float, outside_ratio: float | None = None) -> str:
    """Follows every gain in a first line, since a faster step need not make the job as much faster."""
    if after_ms >= before_ms:
        return ""
    share, gain = outside_share(script, before_ms), job_gain(script, before_ms, after_ms, outside_ratio)
    text = ""
    if share and outside_ratio is None:
        text = f" The job gains about {times(gain)}, if the {share:.0%} of its time outside the step stays as it is."
    elif share and outside_ratio:
        outcome = f"gains about {times(gain)}" if gain > _NOTABLE_GAIN else "as a whole gains nothing"
        changes = abs(outside_ratio - 1) > _NOTABLE_CHANGE or outside_ratio > 1 >= gain
        change = f"{times(outside_ratio)} slower" if outside_ratio > 1 else f"{times(1 / outside_ratio)} faster"
        text = f" The job {outcome}, since {share:.0%} of its time lies outside the step"
        text += f", and that gets {change}." if changes else "."
    saved_s = ((script and script.job_steps) or 0) * before_ms / (1 - (share or 0.0)) * (1 - 1 / gain) / 1000
    if script and saved_s >= _NOTABLE_SAVING_S and gain > _NOTABLE_GAIN:
        text += f" That saves about {duration(saved_s)} over its {script.job_steps:,} steps."
    return text
