"""Casts between fp32 and half precision eat the gain.

Autocast casts every weight again in each autocast block, and with `inference_mode` or frozen weights on each call. It
also runs norms and softmax in fp32, so activations go up and down around them. With a small batch, casting a weight
costs more than using it.

**Evidence.** Device time in casts that is a quarter or more of what half precision saves before them. With no baseline,
casts that take 15% of the step and half as long as the matmuls.

**Remedy.** Store inference and frozen weights in half precision. For activations, `torch.compile` fuses the casts away.

**False alarms.** Weights that are being trained need their fp32 copy.
"""

from ampdoctor.record.profile import HEAVY, Operator
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, total_ms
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
    frozen = _frozen_weight_casts(evidence, casts)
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
