"""Outputs are not finite in half precision, or GradScaler keeps skipping updates.

fp16 cannot hold a value above 65504. Once one appears, the loss is NaN and every update is skipped. Such a run
also looks faster than it is.

**Evidence.** `run` checks the outputs and the loss of each variant, names the first module whose output is not
finite, and counts skipped updates. It fires only if fp32 is finite. In a trace, it sees GradScaler at work with no
optimizer step after it.

**Remedy.** bf16, which has fp32's range. Otherwise keep that module in fp32, or normalise what feeds it.

**False alarms.** GradScaler skips a few of the first updates while it finds its scale. `run` waits for that; a
trace of the first steps cannot tell the two apart, and says so.
"""

from ampdoctor.hardware.devices import supports
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change, use
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.rule import Attempt, Rule

_FP16_MAX = 65504
_FEWEST_STEPS = 8
# An input within this factor of the limit is worth naming: a sum of a hundred passes it.
_NEAR_LIMIT = 100


def check(evidence: Evidence) -> Claim | None:
    subject, script, marks = evidence.subject, evidence.script, evidence.profile.marks
    if subject is None or script is None:
        if marks.get("scaler_checks") and marks.get("annotations") and not _updates(evidence):
            return RULE.claim(
                0.0,
                "GradScaler skipped every optimizer update in this trace, so the gradients were not finite.",
                "If these were not the job's first 20 steps, switch to bf16, or use `ampdoctor run` to "
                "find the module.",
                wrong=True,
            )
        return None
    fp32 = evidence.variants.get("fp32")
    steps, skipped = (sum(getattr(block, name) for block in subject.blocks) for name in ("steps", "skipped"))
    keeps_skipping = steps >= _FEWEST_STEPS and skipped > steps / 2
    if (subject.finite and not keeps_skipping) or (fp32 is not None and not fp32.finite):
        return None

    first, facts, trials = subject.overflow, [], []
    if first and first.place.module:
        summary = f"The {evidence.dtype} run is not finite, starting in module {first.place.module} ({first.kind})."
    elif not subject.finite:
        summary = f"The {evidence.dtype} run's loss or weights are not finite."
    else:
        summary = f"The {evidence.dtype} gradients overflow even after the loss scale has had time to settle."
    if first and first.largest_input and first.largest_input > _FP16_MAX / _NEAR_LIMIT and evidence.dtype == "fp16":
        facts.append(f"Its largest input is {first.largest_input:,.0f}, and fp16 ends at {_FP16_MAX:,}.")
    if skipped:
        facts.append(f"GradScaler skipped {skipped} of {steps} timed updates, which also flatters the step time.")
    advice = evidence.words.keep_in_fp32
    if evidence.dtype == "fp16" and supports(evidence.device, "bf16") is not False:
        advice = f"Use bf16, which has the range of fp32: {evidence.words.switch_to('bf16')}."
        trials.append(Trial(Change(precision="bf16")))
    elif first and first.place.module:
        trials.append(Trial(use("fp32-modules", modules=[first.place.module])))
    where = [first.place] if first else place_of(script.site)
    claim = RULE.claim(0.0, summary, advice, where=where, evidence=facts, trials=trials, wrong=True)
    claim.finding.lost_share = skipped / steps if subject.finite else 1.0
    return claim


def _updates_again(attempt: Attempt) -> bool:
    return sum(block.skipped for block in attempt.after) < sum(block.steps for block in attempt.after) / 2


def _updates(evidence: Evidence) -> bool:
    return bool(evidence.profile.marks.get("optimizer_steps"))


RULE = Rule(
    "overflow",
    __doc__,
    check,
    before="""\
with torch.autocast("cuda", torch.float16):
    y = model(raw_readings)
""",
    after="""\
with torch.autocast("cuda", torch.bfloat16):
    y = model(raw_readings)
""",
    kind="numbers",
    is_cured=_updates_again,
    headline="But its numbers are wrong: it overflows.",
)
