"""New shapes keep triggering attention plans, convolution autotuning or recompiles.

cuDNN attention, which fp32 never uses, builds a plan for each new sequence length. `cudnn.benchmark` times every
algorithm for each new shape. `torch.compile` and JAX compile again. A benchmark with one fixed shape hides all of
these. JAX also compiles for each new value of a static argument, and for a function that is jitted inside the loop.

**Evidence.** The host is stuck for milliseconds inside an attention or convolution operator, or in the compiler, while
the device idles, and the shapes differ from step to step. `run` times the same batches twice, takes the difference as
the cost of their shapes, and spreads it over the job's steps, or over 1,000 where their number is not known.

**Remedy.** `torch.backends.cuda.enable_cudnn_sdp(False)`; `torch.backends.cudnn.benchmark = False`;
`torch.compile(dynamic=True)`; or pad inputs to a few fixed sizes.

**False alarms.** A job with few distinct shapes stops paying once it has seen them all. So a live run does not
count a single new shape, or new shapes in under 1% of its timed steps; one that rare and still costly can be missed.
"""

from ampdoctor.record.profile import HEAVY, Cause, Operator, Role
from ampdoctor.record.results import Trial, shapes_vary
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, place_of, places_of
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms

_FAR_MORE = "Hardly any shape has come twice yet, so there may be far more, and the step may be far slower."
_BUCKET = "or pad the inputs to a few fixed sizes."
# A convolution launches a handful of kernels; autotuning launches every algorithm several times.
_AUTOTUNING_LAUNCHES = 25
# An autotuned convolution has this many kinds of kernel, and spends this share of its time on those it rejects.
_AUTOTUNING_KERNELS, _WASTED_SHARE = 5, 0.9


def check(evidence: Evidence) -> Claim | None:
    profile, words = evidence.profile, evidence.words
    blocks = evidence.subject.blocks if evidence.subject else []
    steps = sum(block.steps for block in blocks)
    new_shapes = sum(block.new_shapes for block in blocks) if shapes_vary(blocks) else 0
    varying = [op for op in evidence.operators(*HEAVY) if op.shapes and op.calls % 1 and profile.steps]
    tuned = [op for op in varying if op.kind == "convolution" and _is_autotuned(op)]
    # A stall on a shape that every step has, or a compile in the first step alone, is a cold start.
    suspects = evidence.operators(*HEAVY) if new_shapes else varying
    stuck = [op for op in suspects if op.stall_ms and not any(op is other for other in tuned)]
    recompiles = new_shapes or profile.marks.get("later_compiles")
    compiling = [wait for wait in profile.stalls if wait.cause is Cause.COMPILING and recompiles]
    costs = {
        "attention": sum(op.stall_ms for op in stuck if op.kind == "attention"),
        "convolution": sum(op.stall_ms for op in stuck if op.kind == "convolution"),
        "compiling": sum(wait.ms for wait in compiling),
    }
    if tuned:
        allocating = sum(wait.ms for wait in profile.stalls if wait.cause is Cause.ALLOCATING)
        costs["convolution"] += allocating + sum(_WASTED_SHARE * op.ms + op.idle_ms + op.stall_ms for op in tuned)
    cause = max(costs, key=costs.__getitem__)
    shapes = evidence.subject.new_shapes if evidence.subject and all(block.steady_ms for block in blocks) else None
    shapes = None if profile.marks.keys() & {"new_functions", "new_static_arguments"} else shapes
    if shapes:
        cause = cause if costs[cause] else _likeliest_cause(evidence)
        costs[cause] = shapes.step_ms
    if not cause or not evidence.matters(costs[cause]):
        return None
    operators = [op for op in stuck + tuned if op.kind == cause]
    trials = []
    if cause == "attention":
        summary = "cuDNN attention builds a new plan for every new sequence length"
        advice = f"{words.disable_cudnn_attention}, {_BUCKET}"
        trials.append(Trial(use("attention-backend", cudnn=False), advice=f"{words.disable_cudnn_attention}."))
    elif cause == "compiling":
        summary, advice, trials = _recompiling(evidence)
    elif evidence.environment.settings.get("cudnn_benchmark", bool(tuned)):
        summary = f"{words.autotuner} times every algorithm again for every new shape"
        advice = f"{words.disable_autotuning}, {_BUCKET}"
        trials.append(Trial(use("cudnn", benchmark=False), advice=f"{words.disable_autotuning}."))
    else:
        summary, advice = (
            "cuDNN builds new convolution plans for every new shape",
            "Pad the inputs to a few fixed sizes.",
        )
    facts = [f"{new_shapes} of {steps} timed steps had an input shape not seen before."] if new_shapes else []
    if not any(trial.is_bound for trial in trials):
        facts.append("The cost falls once shapes repeat, so a long job may gain less from the remedy.")
    if shapes:
        facts = [
            f"A new shape costs {ms(shapes.each_ms, 2)} once. About {shapes.expected:,} are expected in "
            f"{shapes.steps:,} steps, and every step time here includes its share of them."
        ]
        facts += [_FAR_MORE] * shapes.may_be_far_more
    return RULE.claim(
        costs[cause],
        f"{summary}, which takes {ms(costs[cause])} of each step.",
        advice,
        operators=operators,
        where=places_of(operators)
        or [wait.place for wait in compiling]
        or places_of(evidence.operators(cause))
        or place_of(evidence.script.site if evidence.script else None),
        evidence=facts,
        trials=trials,
        idle_before=[operator for operator in profile.operators if operator.stall_ms],
    )


def _recompiling(evidence: Evidence) -> tuple[str, str, list[Trial]]:
    words, marks = evidence.words, evidence.profile.marks
    bound = [Trial(use("compile-once"), is_bound=True)]
    if marks.get("new_functions"):
        advice = "Jit the function once, before the loop, and pass whatever changes as an argument."
        return "The step is jitted anew in every step, and so compiled again", advice, bound
    if marks.get("new_static_arguments"):
        advice = "Take that number out of static_argnums and static_argnames."
        return f"A static argument keeps changing, so {words.compiler} compiles again", advice, bound
    pad = "Pad each size that varies to a power of two, and mask the padding."
    advice = f"{words.compile_dynamically}, {_BUCKET}" if words.compile_dynamically else pad
    return f"{words.compiler} compiles again for new shapes", advice, [Trial(use("compile-once"), advice=pad)]


def _likeliest_cause(evidence: Evidence) -> str:
    """For a profile that met no new shape."""
    if evidence.script and evidence.script.compiled:
        return "compiling"
    if any("cudnn" in kernel for operator in evidence.operators("attention") for kernel in operator.kernels):
        return "attention"
    return "convolution" if evidence.profile.on_gpu and evidence.operators("convolution") else ""


def _is_autotuned(operator: Operator) -> bool:
    in_cudnn = operator.role is not Role.IM2COL_CONVOLUTION
    return (
        in_cudnn
        and operator.launches > _AUTOTUNING_LAUNCHES * operator.calls
        and len(operator.kernels) >= _AUTOTUNING_KERNELS
    )


RULE = Rule(
    "shape-churn",
    __doc__,
    check,
    before="""\
torch.backends.cudnn.benchmark = True
for crop in crops_of_any_size:
    y = model(crop)
""",
    after="""\
torch.backends.cudnn.benchmark = False
for crop in crops_of_any_size:
    y = model(crop)
""",
    supersedes=("host-sync",),
    explains_idle=True,
)
