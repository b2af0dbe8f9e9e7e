"""The script clips or applies gradients that still hold GradScaler's factor, or leaves a loss without it.

Clipping them to a norm of 1 and then dividing by 65,536 makes each update that much too small. Calling
`optimizer.step()` in place of `scaler.step(optimizer)` makes it that much too large.

**Evidence.** In a twin run the weights move otherwise than in fp32, and an operator writes to the gradients between the
backward pass and their unscaling. Or the optimizer reads them before that, and the job differs from fp32 or overflows.
A backward pass whose loss was not scaled is reported only if scaling it is proven to be the cure.

**Remedy.** `scaler.unscale_(optimizer)` before that line, `scaler.step(optimizer)` for the update, or
`scaler.scale(loss)` for each backward pass.

**False alarms.** None is known. Dividing or averaging scaled gradients does no harm, and the twin run then agrees.
"""

from dataclasses import replace

from ampdoctor.record.results import Rewrite
from ampdoctor.rules.evidence import Claim, Evidence, sites_of
from ampdoctor.rules.numbers.common import to_bf16, wrong_numbers
from ampdoctor.rules.rule import Cure, Rule


def check(evidence: Evidence) -> Claim | None:
    return _applied(evidence) or _edited(evidence) or _never_scaled(evidence)


def _applied(evidence: Evidence) -> Claim | None:
    latest, subject = evidence.numbers.latest, evidence.subject
    is_harmed = evidence.numbers.differs or (subject and (subject.overflow or not subject.finite))
    if not (is_harmed and latest and latest.scaled_update and latest.loss_scale):
        return None
    where = [latest.scaled_update]
    trials = evidence.edit(Rewrite("step-through-scaler", sites_of(where)), evidence.words.step_through_scaler)
    summary = f"This step applies gradients that are still multiplied by {latest.loss_scale:,.0f}."
    claim = wrong_numbers(RULE, evidence, summary, trials + to_bf16(evidence, "with no GradScaler"), where)
    return replace(claim, supersedes=(*claim.supersedes, "overflow", "overflow-risk"))


def _edited(evidence: Evidence) -> Claim | None:
    early = evidence.numbers.early
    if not (evidence.numbers.differs and early and early.scaled_edit and early.loss_scale):
        return None
    trials = evidence.edit(Rewrite("unscale-first", sites_of(early.scaled_edit)), evidence.words.unscale_first)
    summary = f"This line changes the gradients while they are still multiplied by {early.loss_scale:,.0f}."
    return wrong_numbers(
        RULE, evidence, summary, trials + to_bf16(evidence, "with no GradScaler"), early.scaled_edit[:1]
    )


def _never_scaled(evidence: Evidence) -> Claim | None:
    early = evidence.numbers.early
    if not (evidence.numbers.differs and early and early.unscaled_backward and early.loss_scale):
        return None
    where = [early.unscaled_backward]
    trials = evidence.edit(Rewrite("scale-the-loss", sites_of(where)), evidence.words.scale_each_loss)
    summary = f"This loss is not scaled, and its gradients are still divided by {early.loss_scale:,.0f}."
    claim = wrong_numbers(RULE, evidence, summary, trials, where)
    claim.finding.needs_proof = True  # they may belong to another optimizer, which has no scaler
    return replace(claim, supersedes=())


RULE = Rule(
    "scaled-gradients",
    __doc__,
    check,
    before="""\
scaler.scale(loss).backward()
clip_grad_norm_(model.parameters(), 1.0)
""",
    after="""\
scaler.scale(loss).backward()
scaler.unscale_(optimizer)
clip_grad_norm_(model.parameters(), 1.0)
""",
    kind="numbers",
    cure=Cure.LEARNS_AS_FP32,
    symptoms=("loss",),
    supersedes=("precision-loss",),
    headline="But it trains wrongly: its gradients have the wrong scale.",
)
