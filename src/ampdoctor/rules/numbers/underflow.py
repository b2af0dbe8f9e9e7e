"""Gradients, or the optimizer's terms, are too small for fp16 and become zero.

fp16 holds nothing below 6e-8. Without a GradScaler, the gradient of a mean over many values is often smaller. So is
Adam's usual eps of 1e-8, and with weights in fp16 Adam then divides by zero.

**Evidence.** In a twin run the weights move otherwise than in fp32, and an fp16 operator's result is off by a tenth
from the same operator in fp32 because it is so small. Or the job fails with an eps that is zero in its weights' dtype.

**Remedy.** A GradScaler, with the weights in fp32; or bf16.

**False alarms.** None is known. Small gradients that flush without changing the updates are not reported.
"""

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
        return wrong_numbers(RULE, evidence, summary, [masters], place_of(optimizer.made_at))
    flushed = numbers.early.flushed if numbers.differs and numbers.early else None
    if flushed is None or not script.trains:
        return None
    cause = "Even with its GradScaler, fp16 loses" if script.scaler else "fp16 has no GradScaler here, and so loses"
    summary = (
        f"{cause} the gradients: {percent(flushed.share)} of the values of {operator_name(flushed.place)} become zero."
    )
    scaled = [] if script.scaler else [Trial(Change(precision="fp16"), advice=words.add_scaler, label="a loss scale")]
    return wrong_numbers(
        RULE, evidence, summary, ([masters] if script.casts_weights else scaled) + to_bf16(evidence), [flushed.place]
    )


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
