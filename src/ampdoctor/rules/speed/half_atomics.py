"""Scatter-like operators are slower in half precision than in fp32.

Atomic additions of 16-bit values are slow when many of them meet in the same element. They hide in `scatter_add` and
`index_add`, and in the backward passes of `gather`, `index_select`, `interpolate`, `grid_sample` and some pooling.

**Evidence.** Such an operator on half tensors takes 1.5 times as long as in the baseline. With no baseline, it takes a
fifth of the device's time and 10 times what its memory traffic needs.

**Remedy.** Run that operator in fp32: `x.float()` before it, and a cast back after. Its sums also become more exact.

**False alarms.** With no baseline, contention that is just as bad in fp32.
"""

from ampdoctor.record.profile import HALF
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, total_ms
from ampdoctor.rules.rule import Repro, Rule
from ampdoctor.rules.wording import ms
from ampdoctor.traces.roles import plain_name

_SLOWER = 1.5
# With no baseline: the share of the device's time, and the multiple of what its memory traffic needs.
_SHARE_OF_WORK, _TIMES_TRAFFIC = 0.2, 10


def check(evidence: Evidence) -> Claim | None:
    profile = evidence.profile
    operators, cost = [], 0.0
    for operator in evidence.operators("scatter") if profile.on_gpu else []:
        in_fp32, floor = evidence.in_baseline.get(id(operator)), evidence.floor_ms(operator)
        if operator.dtype not in HALF:
            continue
        if in_fp32 is not None:
            saving = operator.ms - in_fp32 if operator.ms > _SLOWER * in_fp32 else 0.0
        else:
            saving = (
                operator.ms / 2
                if operator.ms > max(_SHARE_OF_WORK * profile.busy_ms, _TIMES_TRAFFIC * (floor or 0))
                else 0.0
            )
        if saving:
            operators.append(operator)
            cost += saving
    if not evidence.matters(cost):
        return None
    first, calls = operators[0], sorted({operator.call or operator.name for operator in operators})
    name = plain_name(first.name)
    what = f"{name}, in the backward pass of {first.call}," if first.backward and first.origin else name
    facts = ["No baseline shows what it takes in fp32, so the cost is an estimate."]
    if id(first) in evidence.in_baseline:
        facts = [f"It takes {ms(total_ms(operators))}, and {ms(total_ms(operators) - cost)} in fp32."]
    return RULE.claim(
        cost,
        f"{what} adds atomically in {first.dtype}, which is slow where indices repeat.",
        evidence.words.in_fp32(calls),
        operators=operators,
        evidence=facts,
        trials=[Trial(use("fp32-operators", operators=calls))],
    )


RULE = Rule(
    "half-atomics",
    __doc__,
    check,
    before="totals = totals.index_add(0, index, messages)",
    after="totals = totals.float().index_add(0, index, messages.float()).to(messages.dtype)",
    repro=Repro.OTHER_DTYPES,
)
