"""The first line of `tune`'s report."""

from ampdoctor.changes import describe, specs_of
from ampdoctor.measure.twin.agreement import UPDATES
from ampdoctor.record.results import Finding, Tuning
from ampdoctor.remedies.spec import Scope
from ampdoctor.rules.wording import times


def needs_edit(finding: Finding) -> bool:
    return not finding.trials or any(spec.scope is Scope.SOURCE for spec in specs_of(finding.trials[0].change))


def larger_edit(findings: list[Finding], saved_ms: float) -> str:
    """A sentence on a finding that no recipe can cure, where it costs more than the recipe saves."""
    for number, finding in enumerate(findings, 1):
        if needs_edit(finding) and finding.cost_ms > saved_ms:
            return f" An edit to the script may gain more: see finding {number}, {finding.rule}."
    return ""


def recipe_verdict(tuning: Tuning) -> str:
    if tuning.curve and not tuning.curve.follows:
        doubt = "strays from fp32's. Do not use it"
        if not tuning.curve.strays:
            doubt = "could not be judged: two fp32 runs differ about as much. Try a longer --curve"
        return f"{describe(tuning.setting)} is {times(tuning.speedup)} faster, but its loss {doubt}."
    low, high = tuning.interval or (tuning.speedup, tuning.speedup)
    if low <= 1 <= high:
        return f"{describe(tuning.setting)} makes the numbers right, with no clear change in the step time."
    if tuning.speedup < 1:
        return f"{describe(tuning.setting)} makes the numbers right, at {times(1 / tuning.speedup)} the step time."
    gain = f"{describe(tuning.setting)} is {times(tuning.speedup)} faster than the script as written"
    if tuning.allowed:
        return f"{gain}. It changes results, as you allowed, and its loss curve follows the script's."
    if tuning.check and UPDATES in tuning.check.not_checked:
        return f"{gain}. Its weight updates were not checked: {tuning.check.not_checked[UPDATES]}."
    return f"{gain}, and keeps the numbers."
