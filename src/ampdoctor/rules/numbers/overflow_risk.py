"""An operator's values are near the limit of fp16, or on their way to it.

Activations often grow as a model learns, so a job can run for hours before its first NaN.

**Evidence.** `run` takes the largest value of every half-precision operator after its timing. If one is within 16
times of the limit, it follows the script from its start for some seconds, and fits a line to that operator's values.
The rule fires within 4 times of the limit, or if the line reaches it within the job.

**Remedy.** bf16, which has fp32's range. `ampdoctor watch` catches the step if you stay with fp16.

**False alarms.** Values that stop growing. A straight line is only an estimate.
"""

from ampdoctor.record.numbers import LIMITS
from ampdoctor.rules.evidence import Claim, Evidence
from ampdoctor.rules.numbers.common import to_bf16, wrong_numbers
from ampdoctor.rules.rule import Cure, Rule
from ampdoctor.rules.wording import operator_name, times

WORTH_FOLLOWING, _NEAR = 16, 4  # the limit, as a multiple of the largest value
# Where the job's length is not known, a line is believed for this many times the steps that it was fitted to.
_FURTHEST = 10


def check(evidence: Evidence) -> Claim | None:
    numbers, script = evidence.numbers, evidence.script
    trend = numbers.trend
    nearest = trend.latest if trend else (numbers.latest.nearest_limit if numbers.latest else None)
    if nearest is None or script is None or not script.half:
        return None
    reach = trend and trend.reaches_limit_at
    is_coming = bool(trend and reach and reach <= (script.job_steps or _FURTHEST * trend.points[-1][0]))
    if nearest.headroom > (WORTH_FOLLOWING if is_coming else _NEAR):
        return None
    summary = (
        f"The result of {operator_name(nearest.place)} reaches {nearest.largest:,.0f}, and {nearest.dtype} "
        f"ends at {LIMITS[nearest.dtype]:,.0f}: "
        f"only {times(nearest.headroom)} further."
    )
    facts = []
    if trend and reach:
        facts.append(
            f"At the rate of its first {trend.points[-1][0]:,} steps, it gets there near step "
            f"{round(reach, 2 - len(str(reach))):,}."
        )
    elif trend:
        facts.append(f"It did not clearly grow in {trend.points[-1][0]:,} steps.")
    return wrong_numbers(RULE, evidence, summary, to_bf16(evidence), [nearest.place], facts)


RULE = Rule(
    "overflow-risk",
    __doc__,
    check,
    before="""\
with torch.autocast("cuda", torch.float16):
    totals = keys.transpose(1, 2) @ values
""",
    after="""\
with torch.autocast("cuda", torch.bfloat16):
    totals = keys.transpose(1, 2) @ values
""",
    kind="numbers",
    cure=Cure.STAYS_FINITE,
    symptoms=("nan", "inf"),
    headline="But it is close to overflowing.",
)
