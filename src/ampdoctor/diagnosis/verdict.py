"""The first line of a report."""

from ampdoctor.record.profile import HALF, Profile
from ampdoctor.record.results import Comparison, Finding
from ampdoctor.record.run import Record
from ampdoctor.record.setting import AS_WRITTEN, Change
from ampdoctor.rules import RULES
from ampdoctor.rules.wording import ms, times

_COUNTS = {1: "One cause", 2: "Two causes", 3: "Three causes"}
# Two traces are single samples, with no interval. A smaller difference between them is not stated.
_CLEAR_RATIO = 1.1
# An undecided comparison whose interval reaches no further than this is a near tie.
_NEAR_TIE = 0.1


def relation(comparison: Comparison) -> str:
    if comparison.verdict == "faster":
        return f"{times(comparison.speedup)} faster"
    return f"{times(1 / comparison.speedup)} slower" if comparison.verdict == "slower" else comparison.verdict


def half_name(record: Record) -> str:
    if record.subject == AS_WRITTEN:
        return (record.script and record.script.half) or "The script"
    return record.subject or "Half precision"


def live_verdict(record: Record) -> str:
    subject, name = record.variant(record.subject), half_name(record)
    if subject is None or subject.step_ms is None:
        return "No verdict: half precision could not be measured."
    comparison = subject.versus_fp32
    if comparison is None:
        if record.script is None or record.script.half is None:
            return (
                f"No verdict: neither half precision could be measured. As written a step takes {ms(subject.step_ms)}."
            )
        first = f"{name} takes {ms(subject.step_ms)} a step; fp32 could not be measured."
    elif comparison.verdict == "same":
        first = f"{name} is no faster than fp32 here."
    elif comparison.verdict == "undecided" and comparison.interval and _reach(comparison.interval) < _NEAR_TIE:
        first = f"{name} is within {_reach(comparison.interval):.0%} of fp32 here; which is faster is undecided."
    elif comparison.verdict == "undecided":
        spread = (
            f" (speed-up {comparison.interval[0]:.2f}x to {comparison.interval[1]:.2f}x)" if comparison.interval else ""
        )
        first = f"Undecided: the timings are too few or too noisy to tell {name} from fp32{spread}."
        if comparison.interval and not comparison.interval[0] <= 1 <= comparison.interval[1]:
            lean = "faster" if comparison.speedup > 1 else "slower"
            first = f"Undecided: {name} looks {lean} than fp32{spread}, but the timings are too noisy to be sure."
    else:
        first = f"{name} {'is' if record.subject == AS_WRITTEN else 'would be'} {relation(comparison)} than fp32 here."
    if subject.profile is None:
        return f"{first} There is no profile, so no cause was looked for."
    top = record.findings[0] if record.findings else None
    if comparison is None and top is None:
        return f"{first} No rule finds a fault."
    if record.subject != AS_WRITTEN and top and top.proof and top.proof.change == Change(precision="fp32"):
        return f"{first} The cause is {top.rule}: stay with fp32."
    return f"{first} {_causes(record.findings, comparison is not None and comparison.verdict == 'faster')}"


def _reach(interval: tuple[float, float]) -> float:
    return max(interval[1], 1 / interval[0]) - 1


def trace_verdict(record: Record) -> str:
    profile = record.traces[-1].profile
    if "kernels" in profile.missing:
        return "No verdict: this trace has kernel launches but no kernels, so it does not show what the GPU did."
    dtype = profile.main_dtype()
    if len(record.traces) == 1:
        what = f"A step takes {ms(profile.step_ms)}" if profile.steps else f"The profile covers {ms(profile.step_ms)}"
        first = f"{what}{f', with its heavy operators mostly in {dtype}' if dtype else ''}."
        return (
            f"{first} "
            f"{_causes(record.findings, False) if record.findings else 'No rule finds a fault in what it records.'}"
        )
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
    return f"{first} {_causes(record.findings, ratio is not None and ratio >= _CLEAR_RATIO)}"


def trace_speedup(baseline: Profile, half: Profile) -> tuple[float | None, str]:
    if bool(baseline.steps) != bool(half.steps):
        return None, ""
    if half.steps:
        return (baseline.step_ms / half.step_ms if half.step_ms else None), "by step time under the profiler"
    return (
        baseline.busy_ms / half.busy_ms if half.busy_ms else None
    ), "by total compute time, if both hold as many steps"


def _causes(findings: list[Finding], gains: bool) -> str:
    if not findings:
        return "Nothing is wrong: the run is healthy." if gains else "No rule explains that: it is unexplained."
    first = findings[0]
    if first.severity == "wrong" and (headline := RULES[first.rule].headline):
        return headline
    count = _COUNTS.get(len(findings), f"{len(findings)} causes")
    one = len(findings) == 1
    sentence = f"{count} {'holds' if one else 'hold'} it back"
    if first.proof:
        return (
            f"{sentence}, and {'its' if one else 'the first'} remedy makes the step "
            f"{times(first.proof.speedup)} faster."
        )
    return f"{sentence}: {first.rule}{'' if one else ' first'}."
