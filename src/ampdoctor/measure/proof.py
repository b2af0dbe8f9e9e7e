"""Tries each finding's cheap remedy, and marks the finding proven, refuted or untested."""

from statistics import median

from ampdoctor.changes import describe
from ampdoctor.measure import stats
from ampdoctor.measure.arms import Arm
from ampdoctor.measure.bench import Bench
from ampdoctor.record.results import Comparison, Finding, Proof, Trial

_MOST_FINDINGS = 4
_WORTHWHILE = 1.05
_SECONDS_TO_RETIME = 3.0


def prove(findings: list[Finding], bench: Bench, subject: Arm, measured: list[Arm], seconds: float) -> None:
    """`measured` holds arms that are timed already, which a remedy with the same setting reuses."""
    session = bench.session
    deadline = session.clock() + seconds
    known = {arm.setting.key: arm for arm in reversed(measured)}
    references = [subject, *(arm for arm in measured if arm.setting.key == subject.setting.key)]
    queues = [(finding, list(finding.trials)) for finding in findings[:_MOST_FINDINGS]]
    unfinished: set[str] = set()  # the rules with a remedy for which no budget was left
    while turn := [(finding, trials.pop(0)) for finding, trials in queues if trials and finding.status == "untested"]:
        arms = []
        for _, trial in turn:
            setting = subject.setting.changed(trial.change)
            arms.append(known.setdefault(setting.key, Arm(describe(trial.change), setting)))
        new = [arm for arm in dict.fromkeys(arms) if not arm.blocks and not arm.error]
        # The subject is timed again beside them, so that both see the same process.
        references.append(again := subject.untimed())
        beside = [arm for arm in new if arm.process_key == again.process_key]
        for group, reference in (
            ([again, *beside] if beside else [], again),
            ([a for a in new if a not in beside], subject),
        ):
            if group and (
                session.clock() < deadline or (session.options.budget is None and not any(f.proof for f in findings))
            ):
                bench.measure(group, reference, min(3.0 + len(group), max(0.0, deadline - session.clock())))
        for (finding, trial), arm in zip(turn, arms, strict=True):
            if arm.error or not arm.blocks:
                reason = f"{describe(trial.change)}: {arm.error or 'no budget was left to try it'}"
                finding.untested_because = finding.untested_because or reason
                if not arm.error:
                    unfinished.add(finding.rule)
                continue
            seconds = min(_SECONDS_TO_RETIME, deadline - session.clock())
            reference = _nearest(references, arm) or bench.surer_reference(subject, arm, seconds)
            _judge(finding, trial, arm, reference, stats.mean_ms(subject.blocks), finding.rule in unfinished)


def _nearest(references: list[Arm], arm: Arm) -> Arm | None:
    """The one that was timed closest to `arm` in the same process."""
    distances = [
        (abs(block.round - first.round), number)
        for first in arm.blocks[:1]
        for number, reference in enumerate(references)
        for block in reference.blocks
        if block.launch == first.launch
    ]
    return references[min(distances)[1]] if distances else None


def _judge(finding: Finding, trial: Trial, arm: Arm, reference: Arm, step_ms: float, better_is_untried: bool) -> None:
    remedy = describe(trial.change)
    if not arm.finite and (reference.finite or finding.rule == "overflow"):
        finding.untested_because = f"{remedy}: the outputs are not finite"
        return
    comparison = stats.compare(reference.blocks, arm.blocks)
    saving = step_ms * (1 - 1 / comparison.speedup)
    cures = _cures(finding, arm, reference, comparison)
    if cures and 0 < saving <= trial.unrelated_ms:
        finding.doubted = not better_is_untried
        finding.untested_because = (
            f"{remedy}: the step is {comparison.speedup:.2f}x faster, but it could gain that without this cause too"
        )
    elif cures:
        finding.status, finding.doubted, finding.untested_because = "proven", False, None
        finding.proof = Proof(
            comparison.speedup, comparison.interval, step_ms / comparison.speedup, trial.change, remedy
        )
        # A broad remedy may also gain what belongs to other findings, and a second choice only some of this one's.
        if trial.decisive or finding.severity == "wrong":
            finding.cost_ms = max(0.0, saving)
        elif trial is finding.trials[0] or saving >= finding.cost_ms / 2:
            finding.cost_ms = min(saving, finding.cost_ms)
    elif finding.severity == "wrong":
        finding.untested_because = f"{remedy}: it did not cure this"
    elif comparison.interval is None or comparison.interval[1] > 1.1 * _WORTHWHILE:
        finding.untested_because = f"{remedy}: the timings were too noisy to tell"
    elif trial.decisive:
        finding.status, finding.untested_because = "refuted", f"{remedy} gained under 5%"
    elif not better_is_untried:
        finding.doubted, finding.untested_because = True, f"{remedy}: it gained under 5%"


def _cures(finding: Finding, arm: Arm, reference: Arm, comparison: Comparison) -> bool:
    if finding.rule == "overflow":
        return sum(block.skipped for block in arm.blocks) < sum(block.steps for block in arm.blocks) / 2
    if finding.rule == "memory-growth":
        before, after = (median(block.growth_mb for block in each.blocks) for each in (reference, arm))
        return after < 0.1 * before
    return comparison.verdict == "faster" and comparison.speedup >= _WORTHWHILE
