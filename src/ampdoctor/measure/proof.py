"""Tries each finding's cheap remedy, and marks the finding proven, refuted or untested."""

from collections.abc import Iterator

from msgspec.structs import replace

from ampdoctor.changes import describe
from ampdoctor.measure import stats
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.record.results import Finding, Proof, Trial
from ampdoctor.rules import RULES
from ampdoctor.rules.rule import WORTHWHILE, Attempt

_MOST_FINDINGS = 4
_SECONDS_TO_RETIME = _SECONDS_A_GROUP = 3.0
# A trial whose interval reaches this far above a worthwhile gain has shown nothing either way.
_NOISY_RATIO = 1.1


def prove(
    findings: list[Finding], timer: Timer, subject: Timing, measured: list[Timing], seconds: float
) -> Iterator[list[Finding]]:
    """Yields the findings after each turn. A remedy with the setting of one of `measured` reuses that timing."""
    clock, findings = timer.pool.clock, list(findings)
    deadline = clock() + seconds
    known = {timing.setting.key: timing for timing in reversed(measured)}
    references = [subject, *(timing for timing in measured if timing.setting.key == subject.setting.key)]
    queues = {index: list(finding.trials) for index, finding in enumerate(findings[:_MOST_FINDINGS])}
    unfinished: set[int] = set()  # the findings with a remedy for which no budget was left
    while turn := {at: trials.pop(0) for at, trials in queues.items() if trials and findings[at].status == "untested"}:
        settings = {index: subject.setting.changed(trial.change) for index, trial in turn.items()}
        for index, setting in settings.items():
            known.setdefault(setting.key, Timing(describe(turn[index].change), setting))
        wanted = dict.fromkeys(known[setting.key] for setting in settings.values())
        new = [timing for timing in wanted if not timing.blocks and not timing.error]
        # The subject is timed again beside them, so that both see the same process.
        again = subject.anew()
        beside = [timing for timing in new if timing.process_key == again.process_key]
        apart = [timing for timing in new if timing not in beside]
        for group, reference in (([again, *beside] if beside else [], again), (apart, subject)):
            may_overrun = timer.pool.options.budget is None and not any(finding.proof for finding in findings)
            if group and (clock() < deadline or may_overrun):
                share = min(_SECONDS_A_GROUP + len(group), max(0.0, deadline - clock()))
                timings = timer.compare(group, reference, share).timings
                references += [timings.pop(0)] if reference is again else []
                known |= {timing.setting.key: timing for timing in timings}
        for index, trial in turn.items():
            finding, tried = findings[index], known[settings[index].key]
            if tried.ran:
                seconds = min(_SECONDS_TO_RETIME, deadline - clock())
                reference = _nearest(references, tried) or timer.surer_reference(subject, tried, seconds)
                findings[index] = _judged(finding, trial, tried, reference, subject.step_ms, index in unfinished)
            else:
                reason = f"{describe(trial.change)}: {tried.error or 'no budget was left to try it'}"
                findings[index] = replace(finding, untested_because=finding.untested_because or reason)
                unfinished |= set() if tried.error else {index}
        yield list(findings)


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
    if not tried.finite and (reference.finite or finding.kind == "numbers"):
        return replace(finding, untested_because=f"{remedy}: the outputs are not finite")
    comparison = stats.compare(reference.blocks, tried.blocks)
    saving = step_ms * (1 - 1 / comparison.speedup)
    cures = RULES[finding.rule].is_cured(Attempt(reference.blocks, tried.blocks, comparison))
    if cures and 0 < saving <= trial.unrelated_ms:
        reason = f"the step is {comparison.speedup:.2f}x faster, but it could gain that without this cause too"
        return replace(finding, doubted=not better_is_untried, untested_because=f"{remedy}: {reason}")
    if cures:
        proof = Proof(comparison.speedup, comparison.interval, step_ms / comparison.speedup, trial.change, remedy)
        cost_ms = _proven_cost(finding, trial, saving)
        return replace(finding, status="proven", doubted=False, untested_because=None, proof=proof, cost_ms=cost_ms)
    if finding.severity == "wrong":
        return replace(finding, untested_because=f"{remedy}: it did not cure this")
    if comparison.interval is None or comparison.interval[1] > _NOISY_RATIO * WORTHWHILE:
        return replace(finding, untested_because=f"{remedy}: the timings were too noisy to tell")
    if trial.decisive:
        return replace(finding, status="refuted", untested_because=f"{remedy} gained under 5%")
    if better_is_untried:
        return finding
    return replace(finding, doubted=True, untested_because=f"{remedy}: it gained under 5%")


def _proven_cost(finding: Finding, trial: Trial, saving: float) -> float:
    """A broad remedy may also gain what belongs to other findings, and a second choice only some of this one's."""
    if trial.decisive or finding.severity == "wrong":
        return max(0.0, saving)
    is_fair = trial is finding.trials[0] or saving >= finding.cost_ms / 2
    return min(saving, finding.cost_ms) if is_fair else finding.cost_ms
