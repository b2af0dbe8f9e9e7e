"""Gradients, or the optimizer's terms, are too small for fp16 and become zero.

fp16 holds nothing below 6e-8. Without a GradScaler, the gradient of a mean over many values is often smaller. So is
Adam's usual eps of 1e-8, and with weights in fp16 Adam then divides by zero.

**Evidence.** In a twin run the weights move otherwise than in fp32, and an fp16 operator's result is off by a tenth
from the same operator in fp32 because it is so small. Or the job fails with an eps that is zero in its weights' dtype.
Under TensorFlow no operator is inspected, so the rule fires only if there is no loss scale and bf16 is a proven cure.

**Remedy.** A GradScaler, with the weights in fp32; or bf16.

**False alarms.** None is known. Small gradients that flush without changing the updates are not reported.
"""

from dataclasses import replace

from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change, RemedyUse
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.numbers.common import percent, to_bf16, wrong_numbers
from ampdoctor.rules.rule import Cure, Rule
from ampdoctor.rules.wording import operator_name


def check(evidence: Evidence) -> Claim | None:
    numbers, script, subject, words = evidence.numbers, evidence.script, evidence.subject, evidence.words
    if script is None or subject is None:
        return None
    masters = Trial(
        Change("fp16", [RemedyUse("fp32-weights")]), advice=words.fp32_weights("fp16"), label="weights in fp32"
    )
    eps = numbers.latest and numbers.latest.flushed_eps
    if eps and (numbers.differs or not subject.finite or subject.overflow):
        optimizer = script.optimizers[0]
        summary = (
            f"{optimizer.name}'s eps of {eps:g} is zero in fp16, the weights' dtype, so small gradients are "
            "divided by zero."
        )
        claim = wrong_numbers(RULE, evidence, summary, [masters], place_of(optimizer.made_at))
        overflows_before_any_update = subject.overflow and subject.overflow.step == 1
        return replace(claim, supersedes=()) if overflows_before_any_update else claim
    flushed = numbers.early.flushed if numbers.differs and numbers.early else None
    if not script.trains:
        return None
    if flushed is None:
        return _suspected(evidence)
    cause = "Even with its loss scale, fp16 loses" if script.scaler else "fp16 has no loss scale here, and so loses"
    summary = (
        f"{cause} the gradients: {percent(flushed.share)} of the values of {operator_name(flushed.place)} become zero."
    )
    scaled = [] if script.scaler else [Trial(Change(precision="fp16"), advice=words.add_scaler, label="a loss scale")]
    return wrong_numbers(
        RULE, evidence, summary, ([masters] if script.casts_weights else scaled) + to_bf16(evidence), [flushed.place]
    )


def _suspected(evidence: Evidence) -> Claim | None:
    """In a framework whose operators cannot be inspected. bf16 has fewer digits, so only its range can be the cure."""
    numbers, script = evidence.numbers, evidence.script
    is_unseen = numbers.differs and not (numbers.early and numbers.early.ranges)
    moves_less = numbers.moved is not None and numbers.moved < 1
    if script is None or script.scaler or evidence.dtype != "fp16" or not (is_unseen and moves_less):
        return None
    summary = "fp16 has no loss scale here, and loses updates for lack of range. Small gradients are the likely cause."
    facts = [f"Not tried: {evidence.words.add_scaler}"]
    claim = wrong_numbers(RULE, evidence, summary, to_bf16(evidence), [], facts)
    claim.finding.needs_proof = True
    return replace(claim, supersedes=())


RULE = Rule(
    "underflow",
    __doc__,
    check,
    before="""\
loss.backward()
optimizer.step()
""",
    after="""\
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
""",
    kind="numbers",
    cure=Cure.LEARNS_AS_FP32,
    symptoms=("nan", "loss"),
    supersedes=("overflow", "lost-updates", "precision-loss"),
    headline="But it trains wrongly: small values become zero.",
)
