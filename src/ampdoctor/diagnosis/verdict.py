"""The first line of a report."""

from ampdoctor.diagnosis import claims
from ampdoctor.record.profile import HALF, Profile
from ampdoctor.record.results import Comparison, Finding, Proof
from ampdoctor.record.run import Record
from ampdoctor.record.setting import AS_WRITTEN, Change
from ampdoctor.rules import RULES
from ampdoctor.rules.rule import WORTHWHILE
from ampdoctor.rules.wording import ms, size, times

UNPROVEN = "unproven"  # the topic of a note on a finding whose remedies gained nothing
_UNEXPLAINED = "No rule explains that: it is unexplained."
_COUNTS = {1: "One cause", 2: "Two causes", 3: "Three causes"}
# Two traces are single samples, with no interval. A smaller difference between them is not stated.
_CLEAR_RATIO = 1.1
# An undecided comparison whose interval reaches no further than this is a near tie.
_NEAR_TIE = 0.1
_NOTABLE_MB = 16


def relation(comparison: Comparison) -> str:
    if comparison.verdict == "faster":
        return f"{times(comparison.speedup)} faster"
    return f"{times(1 / comparison.speedup)} slower" if comparison.verdict == "slower" else comparison.verdict


def half_name(record: Record) -> str:
    if record.subject == AS_WRITTEN:
        return (record.script and record.script.half) or "The script"
    return record.subject or "Half precision"


def cured_name(record: Record, proof: Proof) -> str:
    """The precision in which it was measured."""
    return (proof.change and proof.change.precision) or half_name(record)


def live_verdict(record: Record) -> str:
    subject = record.variant(record.subject)
    if subject and subject.step_ms is None and subject.overflow and record.findings:
        cure = _proven_cure(record.findings[0])
        return f"{half_name(record)} overflows, and the script stops before it can be timed.{cure}"
    if subject is None or subject.step_ms is None:
        return "No verdict: half precision could not be measured."
    comparison = subject.versus_fp32
    first = _comparison(record, subject.step_ms, comparison)
    if wrong := what_is_wrong(record):
        return f"{first} {wrong}{_memory(record)}"
    if subject.profile is None:
        return f"{first} There is no profile, so no cause was looked for."
    warning = claims.unexplained_difference(record, half_name(record))
    return warning + _speed(record, first, comparison) + _memory(record) + claims.about_training(record)


def what_is_wrong(record: Record) -> str | None:
    """Beside it, speed does not matter."""
    top = next(iter(record.findings), None)
    headline = RULES[top.rule].headline if top and top.severity == "wrong" else None
    if top is None or headline is None:
        return None
    return headline + _proven_cure(top)


def _proven_cure(finding: Finding) -> str:
    return f" The cure, {finding.proof.summary}, is proven." if finding.proof and claims.is_proven(finding) else ""


def _memory(record: Record) -> str:
    subject, fp32 = record.variant(record.subject), record.variant("fp32")
    if not (subject and subject.memory and fp32 and fp32.memory and fp32.memory.peak_mb >= _NOTABLE_MB):
        return ""
    verb = "needs" if record.subject == AS_WRITTEN else "would need"
    text = f" {half_name(record)} {verb} {subject.memory.peak_mb / fp32.memory.peak_mb:.0%} of fp32's memory"
    top = next((each for each in record.findings if each.kind == "memory" and each.severity != "wrong"), None)
    if top is None:
        return f"{text}."
    saving = f"; the remedy saves {size(top.cost_mb)}" if top.proof and top.cost_mb else ""
    return f"{text}, since {RULES[top.rule].headline}{saving}."


def _speed(record: Record, first: str, comparison: Comparison | None) -> str:
    findings = [finding for finding in record.findings if finding.kind == "speed"]
    if not findings:
        if any(note.topic == UNPROVEN for note in record.notes):
            return f"{first} No remedy that was tried gains 5%: see the notes."
        if comparison is not None and comparison.verdict in ("same", "slower"):
            return f"{first} {_UNEXPLAINED}"
        gains = comparison is not None and comparison.verdict == "faster"
        return first if record.findings else f"{first} {claims.no_fault(record, gains)}"
    top = findings[0]
    proof = top.proof if top.severity == "slow" and claims.is_proven(top) else None
    if proof and record.subject != AS_WRITTEN and proof.change == Change(precision="fp32"):
        return f"{first} The cause is {top.rule}: stay with fp32."
    if proof and proof.step_ms and proof.speedup and proof.speedup >= WORTHWHILE:
        cure = _cure(record, findings, proof, proof.speedup, proof.step_ms)
        return f"{first} {cure}" if comparison and comparison.verdict != "undecided" else f"{cure} {first}"
    return f"{first} {_causes(findings)}"


def _comparison(record: Record, step_ms: float, comparison: Comparison | None) -> str:
    name = half_name(record)
    if comparison is None:
        if record.script is None or record.script.half is None:
            return f"No verdict: neither half precision could be measured. As written a step takes {ms(step_ms)}."
        return f"{name} takes {ms(step_ms)} a step; fp32 could not be measured."
    if comparison.verdict == "same":
        return f"{name} is no faster than fp32 here."
    if comparison.verdict != "undecided":
        written = record.variant(AS_WRITTEN)
        share = claims.outside_share(record.script, (written and written.step_ms) or step_ms)
        where = f", in the step; {share:.0%} of the job's time lies outside it" if share else ""
        verb = "is" if record.subject == AS_WRITTEN else "would be"
        return f"{name} {verb} {relation(comparison)} than fp32 here{where}."
    interval = comparison.interval
    if interval and _reach(interval) < _NEAR_TIE:
        return f"{name} is within {_reach(interval):.0%} of fp32 here; which is faster is undecided."
    spread = f" (speed-up {interval[0]:.2f}x to {interval[1]:.2f}x)" if interval else ""
    if interval and not interval[0] <= 1 <= interval[1]:
        lean = "faster" if comparison.speedup > 1 else "slower"
        return f"Undecided: {name} looks {lean} than fp32{spread}, but the timings are too noisy to be sure."
    return f"Undecided: the timings are too few or too noisy to tell {name} from fp32{spread}."


def _cure(record: Record, findings: list[Finding], proof: Proof, speedup: float, step_ms: float) -> str:
    """Against the script as written, which is what the user will compare it with."""
    written = record.variant(AS_WRITTEN)
    before_ms = (written and written.step_ms) or step_ms * speedup
    name = cured_name(record, proof)
    count, rule = len(findings), findings[0].rule
    cause = f"The cause is {rule}" if count == 1 else f"The first of {count} causes is {rule}"
    if record.subject == AS_WRITTEN:
        gain = f"its remedy makes the step {times(speedup)} faster"
    elif before_ms > _CLEAR_RATIO * step_ms:
        gain = f"{name} with its remedy makes the step {times(before_ms / step_ms)} faster than as written"
    else:
        return f"{cause}, and even with its remedy {name} is not clearly faster than the script as written."
    return f"{cause}, and {gain}.{claims.for_the_job(record.script, before_ms, step_ms, proof.outside_ratio)}"


def _reach(interval: tuple[float, float]) -> float:
    return max(interval[1], 1 / interval[0]) - 1


def trace_verdict(record: Record) -> str:
    profile = record.traces[-1].profile
    if "kernels" in profile.missing:
        return "No verdict: this trace has kernel launches but no kernels, so it does not show what the GPU did."
    dtype = profile.main_dtype()
    if len(record.traces) == 1:
        what = f"A step takes {ms(profile.step_ms)}" if profile.steps else f"The profile covers {ms(profile.step_ms)}"
        if profile.unlisted_ms:
            what = f"The rows cover {profile.busy_ms / profile.step_ms:.0%} of about {ms(profile.step_ms, 2)}"
        first = f"{what}{f', with its heavy operators mostly in {dtype}' if dtype else ''}."
        return f"{first} {_causes(record.findings) if record.findings else 'No rule finds a fault in what it records.'}"
    ratio, basis = trace_speedup(record.traces[0].profile, profile)
    name = dtype if dtype in HALF else "The second profile"
    if ratio is None:
        first = "Only one of the two profiles has steps, so their times cannot be compared."
    elif 1 / _CLEAR_RATIO < ratio < _CLEAR_RATIO:
        first = f"{name} is about as fast as the baseline ({basis})."
    else:
        first = (
            f"{name} is {f'{times(ratio)} faster' if ratio > 1 else f'{times(1 / ratio)} slower'} than the "
            f"baseline ({basis})."
        )
    if not record.findings and ratio is not None and ratio >= _CLEAR_RATIO:
        return f"{first} No rule finds a fault in what they record."
    return f"{first} {_causes(record.findings) if record.findings else _UNEXPLAINED}"


def trace_speedup(baseline: Profile, half: Profile) -> tuple[float | None, str]:
    if bool(baseline.steps) != bool(half.steps):
        return None, ""
    if half.steps:
        return (baseline.step_ms / half.step_ms if half.step_ms else None), "by step time under the profiler"
    before, after = (profile.busy_ms + profile.unlisted_ms for profile in (baseline, half))
    return before / after if after else None, "by total compute time, if both hold as many steps"


def _causes(findings: list[Finding]) -> str:
    first, one = findings[0], len(findings) == 1
    if first.severity == "wrong" and (headline := RULES[first.rule].headline):
        return headline
    count = _COUNTS.get(len(findings), f"{len(findings)} causes")
    return f"{count} {'holds' if one else 'hold'} it back: {first.rule}{'' if one else ' first'}."
