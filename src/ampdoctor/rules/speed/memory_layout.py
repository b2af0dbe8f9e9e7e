"""The default NCHW layout costs transposes, and slow 2-D norm and depthwise kernels.

Tensor Core convolutions work in NHWC, so cuDNN transposes on the way in and out of each one. In NCHW, bf16 batch norm
and depthwise convolutions also get kernels that are far from the memory's speed.

**Evidence.** Time in transposing kernels such as `nchwToNhwcKernel`, plus what batch norm and depthwise kernels on
NCHW tensors take beyond their memory traffic.

**Remedy.** `model.to(memory_format=torch.channels_last)`, and the same for the input.

**False alarms.** Models whose other layers convert back to NCHW, such as those with group norm.
"""

from ampdoctor.record.profile import Operator, Role
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, total_ms
from ampdoctor.rules.rule import Repro, Rule
from ampdoctor.rules.wording import ms
from ampdoctor.traces.operators import convolution_shapes, image_index

# Slow norm and depthwise kernels are named from this share of the cost.
_MINOR_SHARE = 0.1


def check(evidence: Evidence) -> Claim | None:
    if not evidence.profile.on_gpu:
        return None
    transposes = [op for op in evidence.operators("layout") if not op.shapes or _is_nchw(op)]
    slow = [op for op in evidence.operators("norm", "convolution") if _is_nchw(op) and _suffers(op)]
    # Batch norm passes over its tensor two or three times.
    excess = sum(max(0.0, op.ms - max(2 * (evidence.floor_ms(op) or op.ms), op.ms / 3)) for op in slow)
    cost = total_ms(transposes) + excess
    if not evidence.matters(cost):
        return None
    facts = [f"Transposes around convolutions take {ms(total_ms(transposes))}."] if transposes else []
    if excess > _MINOR_SHARE * cost:
        facts.append(
            f"NCHW norm and depthwise kernels take {ms(total_ms(slow))}, an estimated {ms(excess, 2)} too much."
        )
    is_3d = any(op.shapes and len(op.shapes[0]) == 5 for op in transposes + slow)
    return RULE.claim(
        cost,
        "The tensors are in NCHW layout, and the fast kernels need NHWC.",
        evidence.words.channels_last(is_3d),
        operators=transposes + (slow if excess > _MINOR_SHARE * cost else []),
        evidence=facts,
        trials=[Trial(use("channels-last"), decisive=True)],
    )


def _is_nchw(operator: Operator) -> bool:
    index = image_index(operator)
    if len(operator.shapes) <= index or len(operator.shapes[index]) not in (4, 5):
        return False
    if operator.strides:
        return operator.strides[index][1] != 1
    return operator.kind == "layout" or not any("channels_last" in k or "nhwc" in k.lower() for k in operator.kernels)


def _suffers(operator: Operator) -> bool:
    if operator.kind == "norm":
        return operator.role is Role.BATCH_NORM
    shapes = convolution_shapes(operator)
    return shapes is not None and shapes[1][1] == 1 and shapes[0][1] > 1


RULE = Rule(
    "memory-layout",
    __doc__,
    check,
    before="y = model(x)",
    after="""\
model.to(memory_format=torch.channels_last)  # once
y = model(x.to(memory_format=torch.channels_last))
""",
    repro=Repro.CHANNELS_LAST,
)
