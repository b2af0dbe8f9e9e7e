"""New shapes keep triggering attention plans, convolution autotuning or recompiles.

cuDNN attention, which fp32 never uses, builds a plan for each new sequence length. `cudnn.benchmark` times every
algorithm for each new shape. `torch.compile` compiles again. A benchmark with one fixed shape hides all three.

**Evidence.** The host is stuck for milliseconds inside an attention or convolution operator, or in the compiler, while
the device idles, and the shapes differ from step to step.

**Remedy.** `torch.backends.cuda.enable_cudnn_sdp(False)`; `torch.backends.cudnn.benchmark = False`;
`torch.compile(dynamic=True)`; or pad inputs to a few fixed sizes.

**False alarms.** A job with few distinct shapes stops paying once it has seen them all. So a live run does not
count a single new shape, or new shapes in under 1% of its timed steps; one that rare and still costly can be missed.
"""

from ampdoctor.record.profile import HEAVY, Operator
from ampdoctor.record.results import Trial, shapes_vary
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, Rule, places_of
from ampdoctor.rules.wording import ms

_BUCKET = "or pad the inputs to a few fixed sizes."
# A convolution launches a handful of kernels; autotuning launches every algorithm several times.
_AUTOTUNING_LAUNCHES = 25


def check(evidence: Evidence) -> Claim | None:
    profile = evidence.profile
    blocks = evidence.subject.blocks if evidence.subject else []
    steps = sum(block.steps for block in blocks)
    new_shapes = sum(block.new_shapes for block in blocks) if shapes_vary(blocks) else 0
    varying = [op for op in evidence.operators(*HEAVY) if op.shapes and op.calls % 1 and profile.steps]
    tuned = [op for op in varying if op.kind == "convolution" and _is_autotuned(op)]
    # A stall on a shape that every step has, or a compile in the first step alone, is a cold start.
    suspects = evidence.operators(*HEAVY) if new_shapes else varying
    stuck = [op for op in suspects if op.stall_ms and not any(op is other for other in tuned)]
    recompiles = new_shapes or profile.marks.get("later_compiles")
    compiling = [wait for wait in profile.stalls if wait.place.op == "compiling" and recompiles]
    costs = {
        "attention": sum(op.stall_ms for op in stuck if op.kind == "attention"),
        "convolution": sum(op.stall_ms for op in stuck if op.kind == "convolution"),
        "compiling": sum(wait.ms for wait in compiling),
    }
    if tuned:
        allocating = sum(wait.ms for wait in profile.stalls if wait.place.op == "allocating")
        costs["convolution"] += allocating + sum(0.9 * op.ms + op.idle_ms + op.stall_ms for op in tuned)
    cause = max(costs, key=costs.__getitem__)
    if not evidence.matters(costs[cause]):
        return None

    operators = [op for op in stuck + tuned if op.kind == cause]
    trials = []
    if cause == "attention":
        summary = "cuDNN attention builds a new plan for every new sequence length"
        advice = f"Call torch.backends.cuda.enable_cudnn_sdp(False), {_BUCKET}"
        trials.append(Trial(use("attention-backend", cudnn=False)))
    elif cause == "compiling":
        summary, advice = "torch.compile compiles again for new shapes", f"Use torch.compile(dynamic=True), {_BUCKET}"
    elif evidence.environment.settings.get("cudnn_benchmark", bool(tuned)):
        summary = "cudnn.benchmark times every algorithm again for every new shape"
        advice = f"Set torch.backends.cudnn.benchmark = False, {_BUCKET}"
        trials.append(Trial(use("cudnn", benchmark=False)))
    else:
        summary, advice = (
            "cuDNN builds new convolution plans for every new shape",
            "Pad the inputs to a few fixed sizes.",
        )
    facts = [f"{new_shapes} of {steps} timed steps had an input shape not seen before."] if new_shapes else []
    return RULE.claim(
        costs[cause],
        f"{summary}, which takes {ms(costs[cause])} of each step.",
        advice,
        operators=operators,
        where=places_of(operators) or [wait.place for wait in compiling],
        evidence=[*facts, "The cost falls once shapes repeat, so a long job may gain less from the remedy."],
        trials=trials,
    )


def _is_autotuned(operator: Operator) -> bool:
    in_cudnn = not any("slow_conv" in name for name in operator.inner)
    return in_cudnn and operator.launches > _AUTOTUNING_LAUNCHES * operator.calls and len(operator.kernels) > 4


RULE = Rule("shape-churn", __doc__, check)
