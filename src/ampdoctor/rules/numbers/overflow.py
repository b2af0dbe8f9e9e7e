"""Outputs are not finite in half precision, or GradScaler keeps skipping updates.

fp16 cannot hold a value above 65504. Once one appears, the loss is NaN and every update is skipped. Such a run
also looks faster than it is. A norm that divides by the infinity gives zeros instead, and the loss stays finite.
In either half precision, rounding can also put a value exactly where a derivative is infinite, as with `sqrt` at 0 or
`acos` at 1.

**Evidence.** `run` checks the outputs and the loss of each variant, and counts skipped updates and batches. At a sign
of trouble it follows the script from its start to the step that fails, even if the script then exits. It repeats that
step to find the operator which first makes such a value from finite inputs, or the derivative whose infinity reaches a
weight. It fires only if fp32 gets past that step. In a trace, it sees GradScaler at work with no optimizer step after
it. Where the outputs stay finite, it needs an infinity inside the step, updates or outputs that differ from fp32's, and
a cure that is proven.

**Remedy.** bf16, which has fp32's range. Otherwise the smallest part in fp32 that keeps that call finite, or the lines
that lead up to the operator. A cure counts only if it ran half as far again as the step that failed.

**False alarms.** GradScaler skips a few of the first updates while it finds its scale. `run` waits for that; a
trace of the first steps cannot tell the two apart, and says so.
"""

from dataclasses import replace

from ampdoctor.record.numbers import LIMITS, Overflow
from ampdoctor.record.results import Trial, keeps_skipping
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.numbers.common import (
    KEEP_AWAY,
    for_more_range,
    lead_up_in_fp32,
    lines_in_fp32,
    percent,
    wrong_numbers,
)
from ampdoctor.rules.rule import Cure, Rule
from ampdoctor.rules.wording import line_of, operator_name

_AT_ZERO = "It is given a zero. In fp16 any value under 3e-8 is zero, so an epsilon such as 1e-8 protects nothing."


def check(evidence: Evidence) -> Claim | None:
    subject, script, marks = evidence.subject, evidence.script, evidence.profile.marks
    if subject is None or script is None:
        if marks.get("scaler_checks") and marks.get("annotations") and not _updates(evidence):
            return RULE.claim(
                0.0,
                "GradScaler skipped every optimizer update in this trace, so the gradients were not finite.",
                "If these were not the job's first 20 steps, switch to bf16, or use `ampdoctor run` to "
                "find the operator.",
                wrong=True,
            )
        return None
    fp32, first = evidence.variants.get("fp32"), subject.overflow
    if evidence.numbers.fp32_fails_too or (fp32 is not None and not fp32.finite and not (first and first.step)):
        return None
    if subject.finite and first is None and not keeps_skipping(subject.blocks):
        return _hidden(evidence)
    steps, skipped = (sum(getattr(block, name) for block in subject.blocks) for name in ("steps", "skipped"))
    passed_over = sum(block.passed_over for block in subject.blocks) if first and first.passed_over else 0
    when = f" in step {first.step:,}" if first and first.step else ""
    if first and first.place.op:
        summary = _located(first, evidence.dtype, when)
    elif not (subject.finite and skipped):
        summary = f"The {evidence.dtype} run's outputs, loss or weights are not finite{when}."
    elif script.scaler_remade_at:
        summary = f"The {evidence.dtype} gradients overflow: each step has a new GradScaler, so the scale never falls."
    else:
        summary = f"The {evidence.dtype} gradients overflow even after the loss scale has had time to settle."
    facts = _about_its_input(first, evidence.dtype) if first else []
    if skipped:
        facts.append(f"GradScaler skipped {skipped} of {steps} timed updates, which also flatters the step time.")
    if passed_over:
        facts.append(f"While {steps:,} steps were timed, the script skipped {passed_over:,} more batches.")
    facts += ["Not tried: make the GradScaler once, before the loop."] * bool(script.scaler_remade_at)
    where = [first.place] if first else place_of(script.scaler_remade_at)
    advice = KEEP_AWAY if first and _needs_digits(first, evidence.dtype) else None
    claim = wrong_numbers(RULE, evidence, summary, _trials(evidence, first), where, facts, advice)
    if passed_over:
        claim.finding.lost_share = passed_over / (steps + passed_over)
    else:
        is_occasional = subject.finite and skipped and (not first or any(each.broken_losses for each in subject.blocks))
        claim.finding.lost_share = skipped / steps if is_occasional else 1.0
    return claim


def _located(first: Overflow, dtype: str | None, when: str) -> str:
    operator = f"{operator_name(first.place)}{' in the backward pass' if first.backward else ''}"
    operator = f"the derivative of {first.derivative_of}" if first.derivative_of else operator
    operator = "a batch norm's running variance" if first.in_statistics else operator
    if first.passed_over:
        what = f"A batch is not finite in {dtype}{when}, and the script goes on without learning from it."
    else:
        what = f"The {dtype} {'gradients are not' if first.derivative_of else 'run stops being'} finite{when}."
    return f"{what} The first such value comes from {operator}."


def _about_its_input(first: Overflow, dtype: str | None) -> list[str]:
    if first.in_statistics:
        return ["That does not show in training. In evaluation, the layer divides its input by the infinity."]
    if first.at_zero and first.derivative_of:
        return [f"The loss is finite, but {first.derivative_of} is given a value at which its derivative is infinite."]
    if first.at_zero:
        return [_AT_ZERO if dtype == "fp16" else "It is given a zero, which rounding may have made."]
    return [_near_limit(first.largest_input)] if first.largest_input and first.dtype == "fp16" else []


def _needs_digits(first: Overflow, dtype: str | None) -> bool:
    """Rather than range, so that bf16 is unlikely to help."""
    return first.at_zero and (first.derivative_of is not None or dtype != "fp16")


def _trials(evidence: Evidence, first: Overflow | None) -> list[Trial]:
    trials = for_more_range(evidence, first.island if first else None)
    if first is None or first.island or not first.leading_lines:
        return trials
    lead_up = lead_up_in_fp32(evidence.words, [first])
    return [lead_up, *trials] if _needs_digits(first, evidence.dtype) else [*trials, lead_up]


def _hidden(evidence: Evidence) -> Claim | None:
    numbers, first = evidence.numbers, evidence.numbers.hidden_overflow
    if first is None:
        return None
    summary = (
        f"The result of {operator_name(first.place)} is too large for fp16 and becomes infinite. Later operators "
        "hide that, so the loss stays finite."
    )
    facts = [_near_limit(first.largest_input or 0.0)]
    if numbers.latest and not numbers.differs:
        off = f"In step {numbers.latest.step:,}, the model's output is off by {percent(numbers.latest.last_error)}."
        facts.append("Few of its first updates, or none, move a weight." if numbers.stands_still else off)
    trials = for_more_range(evidence, numbers.early.island if numbers.early else None)
    if first.place.file and first.place.line:
        site = first.place.file, first.place.line
        loss_lines = numbers.latest.half_lines if numbers.latest else []
        lines = sorted(loss_lines) if site in loss_lines else [site]
        own_lines = lines_in_fp32(lines, [], evidence.words.keep_parts_in_fp32(list(map(line_of, lines))))
        # They are a likelier place for an edit than the island, which may only be the start of what comes before.
        trials.insert(1 if trials and trials[0].change.precision else 0, own_lines)
    claim = wrong_numbers(RULE, evidence, summary, trials, [first.place], facts)
    # Such an infinity may be harmless, as in 1 / (1 + exp(x)), so other causes stand until it is proven.
    claim.finding.needs_proof = True
    return replace(claim, supersedes=())


def _near_limit(largest_input: float) -> str:
    return f"Its largest input is {largest_input:,.0f}, and fp16 ends at {LIMITS['fp16']:,.0f}."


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
    cure=Cure.STAYS_FINITE,
    symptoms=("nan", "inf"),
    supersedes=("precision-loss", "overflow-risk"),
    headline="But its numbers are wrong: it overflows.",
)
