"""The first line of `tune`'s report."""

from ampdoctor.changes import describe, specs_of
from ampdoctor.diagnosis import claims
from ampdoctor.record.results import Edited, Finding, Tuning
from ampdoctor.remedies.spec import Scope
from ampdoctor.rules.wording import size, times


def needs_edit(finding: Finding) -> bool:
    """Whether none of its trials could be part of a recipe."""
    changes = [trial.change for trial in finding.trials if not (trial.change.edits or trial.change.args)]
    return not changes or any(spec.scope is Scope.SOURCE for spec in specs_of(changes[0]))


def larger_edit(findings: list[Finding], saved_ms: float) -> str:
    """A sentence on a finding that no recipe can cure, where it costs more than the recipe saves."""
    for number, finding in enumerate(findings, 1):
        if needs_edit(finding) and finding.cost_ms > saved_ms:
            return f" An edit to the script may gain more: see finding {number}, {finding.rule}."
    return ""


def edits_verdict(edited: Edited, has_recipe: bool) -> str:
    edits = " and ".join(edit.summary for edit in edited.edits)
    how = "as well" if has_recipe else "to the script"
    return f"With an edit {how}, {edits}, the step is {times(edited.speedup)} faster."


def recipe_verdict(tuning: Tuning) -> str:
    speedup = tuning.speedup or 1.0
    if tuning.curve and not tuning.curve.follows:
        doubt = "strays from fp32's. Do not use it"
        if not tuning.curve.strays:
            doubt = "could not be judged: two fp32 runs differ about as much. Try a longer --curve"
        return f"{describe(tuning.setting)} is {times(speedup)} faster, but its loss {doubt}."
    if tuning.peak_mb:
        pace = f"{times(speedup)} faster than" if speedup > 1 else f"at {times(1 / speedup)} the step time of"
        fits = f"{describe(tuning.setting)} fits in {size(tuning.peak_mb)}, {pace} the script as written"
        return fits + claims.about_numbers(tuning.check)
    low, high = tuning.interval or (speedup, speedup)
    if low <= 1 <= high:
        return f"{describe(tuning.setting)} makes the numbers right, with no clear change in the step time."
    if speedup < 1:
        return f"{describe(tuning.setting)} makes the numbers right, at {times(1 / speedup)} the step time."
    gain = f"{describe(tuning.setting)} is {times(speedup)} faster than the script as written"
    if tuning.allowed:
        return f"{gain}. It changes results, as you allowed, and its loss curve follows the script's."
    return gain + claims.about_numbers(tuning.check)
