"""Half precision was asked for, and the heavy operators run in fp32 or fp64 all the same.

The usual causes are an autocast block that leaves the model out, autocast for another device type than the model's,
and fp64 tensors, which autocast never casts. In JAX, one fp32 operand promotes all that follows to fp32. In Keras,
the policy was set after the model was built.

**Evidence.** The recorded dtypes of matmuls, convolutions and attention, or else their kernels' names. A file given
to `trace` as the half-precision one is taken to be meant as such.

**Remedy.** Put the model's call inside autocast, with the model's device type; cast fp64 data and weights to fp32.

**False alarms.** Parts that are kept in fp32 on purpose. The rule fires only when over half of the heavy time is
outside half precision.
"""

from ampdoctor.hardware.devices import preferred_half, supports
from ampdoctor.record.profile import HALF, HEAVY, Operator, Place
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change
from ampdoctor.rules.evidence import Claim, Evidence, place_of, places_of, total_ms
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms

# The share of their time that half precision typically leaves, where no variant has measured it.
_LEFT = {"fp64": 0.15, "fp32": 0.25, "tf32": 0.6}
# Up to this share of the heavy operators' time may be in fp32 on purpose.
_DELIBERATE_SHARE = 0.5
_SLIGHT_LOSS = 3  # times fp32's time


def check(evidence: Evidence) -> Claim | None:
    heavy = [operator for operator in evidence.operators(*HEAVY) if operator.dtype]
    full = [operator for operator in heavy if operator.dtype in _LEFT]
    script, device = evidence.script, evidence.device
    if total_ms(full) <= _DELIBERATE_SHARE * total_ms(heavy):
        return None
    asked = script is not None and script.half is not None
    if script is not None and not asked:
        return None
    # A name alone is weak evidence beside kernels that are known to be half.
    if not asked and any(operator.dtype in HALF for operator in heavy) and not any(op.dtypes for op in full):
        return None
    cost = usual_cost = sum(operator.ms * (1 - _LEFT[str(operator.dtype)]) for operator in full)
    target = evidence.dtype if evidence.dtype in HALF else preferred_half(device) if device else "bf16"
    widened = evidence.variants.get(target)
    if widened and widened.step_ms and widened is not evidence.subject:
        cost = max(0.0, evidence.profile.step_ms - widened.step_ms)
    # Under a minor share of the step it is still the answer to "why did nothing change?", if half was asked for.
    if not asked and not evidence.matters(cost) and any(operator.dtype in HALF for operator in heavy):
        return None

    ran_in = max(_LEFT, key=lambda dtype: total_ms(op for op in full if op.dtype == dtype))
    share = total_ms(full) / total_ms(heavy)
    summary = f"{share:.0%} of the matmul and convolution time is in {ran_in}, not in {evidence.dtype}."
    words, is_in_force = evidence.words, widened is not None and widened is evidence.subject
    advice = words.partly_in_fp32(target) if is_in_force else words.under_mixed_precision(target)
    sites = [site for _, _, site in script.autocast] if script else []
    kind = "cuda" if device and device.kind == "rocm" else device.kind if device else None
    if ran_in == "fp64":
        advice = words.cast_from_fp64
    elif script and script.autocast and all(entered != kind for entered, _, _ in script.autocast):
        advice = (
            f'Your autocast is for "{script.autocast[0][0]}", and the model is on "{kind}". Pass device_type="{kind}".'
        )
    elif script is None:
        advice = f"If this trace was meant to be in half precision, it never took effect. {advice}"
    if widened and widened is not evidence.subject and widened.is_slower_than_fp32:
        advice += f" But {target} is slower than fp32 on this device, so do that only where it pays."
    elif device and supports(device, target) is False:
        advice += f" But this device has no fast {target} arithmetic, so expect a gain only on one that has."
    places = [Place(*site) for site in (script.promoted_at if script else ())]
    places += [*places_of(full)[:1], *(place_of(sites[0]) if sites else []), *places_of(full)[1:]]
    # The line that starts a trainer says the least.
    start = script.site if script and script.framework else None
    claim = RULE.claim(
        cost,
        summary,
        advice,
        operators=full + _no_worse_than_expected(evidence, target),
        where=sorted(places, key=lambda place: (place.line is None, (place.file, place.line) == start)),
        evidence=[f"Those operators take {ms(total_ms(full))} of each step."],
    )
    # Where half precision would gain nothing, this is still why turning it on changed nothing.
    claim.finding.trials = [Trial(Change(precision=target))] if evidence.matters(cost) else []
    claim.finding.usual_cost_ms = 0.0 if evidence.matters(cost) else usual_cost
    return claim


def _no_worse_than_expected(evidence: Evidence, dtype: str) -> list[Operator]:
    """On a device that lacks the dtype, a slight loss in the few operators that have it is no cause of its own."""
    reached = [operator for operator in evidence.operators(*HEAVY) if operator.dtype == dtype]
    fp32_ms = sum(evidence.in_baseline.get(id(operator), 0.0) for operator in reached)
    return reached if supports(evidence.device, dtype) is False and total_ms(reached) <= _SLIGHT_LOSS * fp32_ms else []


RULE = Rule(
    "not-applied",
    __doc__,
    check,
    before="""\
y = model(x)
with torch.autocast("cuda", torch.bfloat16):
    loss = criterion(y, target)
""",
    after="""\
with torch.autocast("cuda", torch.bfloat16):
    y = model(x)
    loss = criterion(y, target)
""",
    supersedes=("cast-overhead", "fp32-activations"),
)
