"""The script clips or edits gradients that still hold GradScaler's factor.

Clipping them to a norm of 1 and then dividing by 65,536 makes each update that much too small.

**Evidence.** In a twin run the weights move otherwise than in fp32, and an operator writes to the gradients between the
backward pass and their unscaling.

**Remedy.** `scaler.unscale_(optimizer)` before that line.

**False alarms.** None is known. Dividing or averaging scaled gradients does no harm, and the twin run then agrees.
"""

from ampdoctor.record.results import Rewrite
from ampdoctor.rules.evidence import Claim, Evidence, sites_of
from ampdoctor.rules.numbers.common import to_bf16, wrong_numbers
from ampdoctor.rules.rule import Cure, Rule


def check(evidence: Evidence) -> Claim | None:
    early = evidence.numbers.early
    if not (evidence.numbers.differs and early and early.scaled_edit and early.loss_scale):
        return None
    trials = evidence.edit(Rewrite("unscale-first", sites_of(early.scaled_edit)), evidence.words.unscale_first)
    summary = f"This line changes the gradients while they are still multiplied by {early.loss_scale:,.0f}."
    return wrong_numbers(
        RULE, evidence, summary, trials + to_bf16(evidence, "with no GradScaler"), early.scaled_edit[:1]
    )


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
    headline="But it trains wrongly: it edits gradients that are still scaled.",
)
