"""Weights or moving averages in half precision round their updates away.

bf16 has three digits, so adding 1e-5 to a weight of 0.02 leaves it as it was. An average with a decay of 0.999 stands
still for the same reason.

**Evidence.** In a twin run the weights move otherwise than in fp32, and long after the start an update still leaves
half of the weights that have a gradient unchanged. For an average: an addition to a half tensor of a weight's shape
loses over half of what it adds.

**Remedy.** Keep them in fp32, and let autocast make the half copies.

**False alarms.** With an optimizer other than Adam, a warm-up of the learning rate that outlasts the measuring.
"""

from ampdoctor.record.numbers import Inspection
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change, RemedyUse
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.numbers.common import percent, wrong_numbers
from ampdoctor.rules.rule import Cure, Rule

_MOST = 0.5


def loses_average(inspection: Inspection | None) -> bool:
    return bool(inspection and inspection.lost_average and inspection.lost_average.share > _MOST)


def check(evidence: Evidence) -> Claim | None:
    numbers, script, dtype = evidence.numbers, evidence.script, evidence.dtype
    latest = numbers.latest
    if latest is None or script is None or not script.half:
        return None
    in_fp32 = Change(script.half, [RemedyUse("fp32-weights")])
    if numbers.differs and latest.unmoved and latest.unmoved > _MOST:
        summary = (
            f"The weights are stored in {dtype}, and an update is too small to change {percent(latest.unmoved)} "
            "of them."
        )
        origin, made_at = evidence.words.origin("precision"), [each.made_at for each in script.optimizers]
        where = [
            place
            for site in ((origin.site if origin else None), *script.casts_at, *made_at)
            for place in place_of(site)
        ]
        return wrong_numbers(
            RULE,
            evidence,
            summary,
            [Trial(in_fp32, advice=evidence.words.fp32_weights(dtype), label="weights in fp32")],
            where,
        )
    # Weights that the script updates by hand look like an average, and the twin run has judged those.
    if latest.lost_average is None or not loses_average(latest) or not script.optimizers:
        return None
    place, share = latest.lost_average.place, min(1.0, latest.lost_average.share)
    summary = f"An average is stored in half precision, and {place.op} rounds {percent(share)} of its update away."
    claim = wrong_numbers(
        RULE,
        evidence,
        summary,
        [Trial(in_fp32, advice=evidence.words.fp32_average, label="the average in fp32")],
        [place],
    )
    claim.finding.lost_share = share
    return claim


RULE = Rule(
    "lost-updates",
    __doc__,
    check,
    before="""\
model.bfloat16()
loss = model(x.bfloat16())
""",
    after="""\
with torch.autocast("cuda", torch.bfloat16):
    loss = model(x)
""",
    kind="numbers",
    cure=Cure.LEARNS_AS_FP32,
    symptoms=("loss",),
    supersedes=("precision-loss",),
    headline="But it trains wrongly: updates are rounded away.",
)
