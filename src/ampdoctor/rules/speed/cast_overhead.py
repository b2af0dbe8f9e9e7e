"""Casts between fp32 and half precision eat the gain.

Autocast casts every weight again in each autocast block, and with `inference_mode` or frozen weights on each call. It
also runs norms and softmax in fp32, so activations go up and down around them. With a small batch, casting a weight
costs more than using it. peft keeps LoRA adapters in fp32, so their layers cast with no autocast at all.

**Evidence.** Device time in casts that is a quarter or more of what half precision saves before them. With no baseline,
casts that take 15% of the step and half as long as the matmuls.

**Remedy.** Store inference and frozen weights in half precision. Keep adapters in bf16, and norms in
their input's dtype. For other activations, `torch.compile` fuses the casts away.

**False alarms.** Weights that are being trained need their fp32 copy.
"""

from ampdoctor.record.profile import HEAVY, Operator, Role
from ampdoctor.record.results import Rewrite, Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, layers_of, total_ms
from ampdoctor.rules.rule import Repro, Rule
from ampdoctor.rules.wording import ms
from ampdoctor.traces.operators import convolution_shapes, matmul_sizes

# Casts matter from this share of what half precision saves before them.
_SHARE_OF_GAIN = 0.25
# With no baseline, from these shares of the step and of the heavy operators' time.
_SHARE_OF_STEP, _SHARE_OF_HEAVY = 0.15, 0.5


def check(evidence: Evidence) -> Claim | None:
    profile, baseline = evidence.profile, evidence.baseline
    casts = evidence.operators("cast")
    cost = total_ms(casts)
    if not evidence.matters(cost):
        return None
    if claim := _wide_adapters(evidence, casts):
        return claim
    frozen = _frozen_weight_casts(evidence, casts) if evidence.words.has_autocast else []
    if not evidence.matters(total_ms(frozen)):
        if baseline is not None and bool(baseline.steps) == bool(profile.steps):
            # Time that other findings explain is not lost to casts.
            explained = total_ms(profile.operators) - total_ms(evidence.operators())
            eats_gain = cost >= _SHARE_OF_GAIN * (baseline.busy_ms - (profile.busy_ms - cost - explained / 2))
        else:
            eats_gain = cost >= _SHARE_OF_STEP * profile.step_ms and cost >= _SHARE_OF_HEAVY * profile.time_in(*HEAVY)
        if not eats_gain:
            return None
        return RULE.claim(
            cost,
            f"Casts to and from {evidence.dtype} take {ms(cost)} of each step, beside {ms(profile.time_in(*HEAVY))} "
            "of matmuls and convolutions.",
            evidence.words.fuse_casts(),
            operators=casts,
            trials=_norms_in_half(evidence, casts),
        )
    return RULE.claim(
        total_ms(frozen),
        f"Autocast casts weights that never change to {evidence.dtype} again on every step.",
        f"Store those weights in half precision once, with {evidence.words.store_in_half(evidence.dtype)} on the "
        "frozen linear and convolution layers. Leave norms, buffers and weights that are averaged or trained later in "
        "fp32.",
        operators=casts,
        where=[operator.place for operator in frozen],
        evidence=[
            f"The casts take {ms(total_ms(frozen))}; the matmuls and convolutions, {ms(profile.time_in(*HEAVY))}."
        ],
        trials=[Trial(use("half-weights"))],
    )


def _wide_adapters(evidence: Evidence, casts: list[Operator]) -> Claim | None:
    script = evidence.script
    products = [op for op in evidence.operators("matmul") if op.dtype in ("fp32", "tf32")]
    products = [op for op in products if evidence.words.is_adapter(op.module or "")]
    layers = {str(op.module).rsplit(".", 2)[0] for op in products}
    # Each such layer also scales its adapter's output and adds it to its own, in fp32.
    sums = [op for op in evidence.operators("other") if op.module in layers]
    casts = [cast for cast in casts if cast.module in layers]
    cost = total_ms(casts) + (total_ms(sums) + total_ms(products)) / 2
    if not evidence.matters(cost):
        return None
    # In fp16 such weights would lose their updates.
    is_safe = script is not None and evidence.dtype == "bf16"
    rewrite = Rewrite("half-adapters", [(file, 0) for file in script.files] if script and is_safe else [])
    return RULE.claim(
        cost,
        f"The adapters are in fp32 beside a {evidence.dtype} model, so each of their layers casts its input up and "
        "its sum down.",
        evidence.words.adapters_in_half,
        operators=casts + sums + products,
        evidence=[f"The casts take {ms(total_ms(casts))}, and the adapters' products {ms(total_ms(products))}."],
        trials=evidence.edit(rewrite),
        idle_before=casts,
    )


def _norms_in_half(evidence: Evidence, casts: list[Operator]) -> list[Trial]:
    norms = layers_of(op for op in evidence.operators("norm") if op.dtype == "fp32" and op.role is not Role.BATCH_NORM)
    widened = [cast for cast in casts if cast.module in norms]
    if not evidence.matters(2 * total_ms(widened)):  # the next layer casts the result down again
        return []
    return evidence.edit(Rewrite("half-norms", layers=layers_of(widened)), "Keep the norms in half precision.", True)


def _frozen_weight_casts(evidence: Evidence, casts: list[Operator]) -> list[Operator]:
    weights: set[tuple[int, ...]] = set()
    for operator in evidence.profile.operators:
        if not operator.backward and (sizes := matmul_sizes(operator)) and sizes[0] == 1:
            weights |= {sizes[2:], sizes[:1:-1]}
        elif shapes := convolution_shapes(operator):
            weights.add(tuple(shapes[1]))
    of_weights = [cast for cast in casts if cast.shapes and tuple(cast.shapes[0]) in weights]
    # A weight that is trained has its gradient cast back.
    trained = {(cast.module, *sorted(cast.shapes[0])) for cast in of_weights if cast.backward}
    return [cast for cast in of_weights if not cast.backward and (cast.module, *sorted(cast.shapes[0])) not in trained]


RULE = Rule(
    "cast-overhead",
    __doc__,
    check,
    before="""\
with torch.autocast("cuda", torch.bfloat16):
    features = frozen_backbone(x)
""",
    after="""\
frozen_backbone.to(torch.bfloat16)  # once
with torch.autocast("cuda", torch.bfloat16):
    features = frozen_backbone(x)
""",
    repro=Repro.STORED_IN_HALF,
)
