"""Turns the findings' rewrites into edits of the user's files."""

from msgspec.structs import replace

from ampdoctor.edits.draft import NoEdit
from ampdoctor.edits.rewrites import REWRITES
from ampdoctor.probe import wire
from ampdoctor.record.results import Finding, Rewrite
from ampdoctor.record.setting import Change
from ampdoctor.workflows.examination import Examination


def with_edits(finding: Finding, examined: Examination) -> Finding:
    """A rewrite that does not fit the code leaves the finding's trials."""
    trials, reasons = [], []
    for trial in finding.trials:
        if trial.rewrite is None:
            trials.append(trial)
            continue
        try:
            edit = REWRITES[trial.rewrite.name](_located(trial.rewrite, examined))
            trials.append(replace(trial, change=Change(edits=[edit]), rewrite=None))
        except NoEdit as reason:
            reasons.append(f"an edit, since {reason}")
    return replace(finding, trials=trials, untested_because=reasons[-1] if reasons and not trials else None)


def _located(rewrite: Rewrite, examined: Examination) -> Rewrite:
    replies = examined.timer.ask(examined.subject, wire.Locate(rewrite.layers)).replies if rewrite.layers else []
    made_at = dict.fromkeys(site for reply in replies[:1] for site in reply.by_layer.values())
    return replace(rewrite, sites=[*rewrite.sites, *made_at])
