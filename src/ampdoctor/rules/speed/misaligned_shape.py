"""A size that is not a multiple of 8 forces a slow matmul or convolution kernel.

The fast half-precision kernels load 16 bytes at a time. With an odd size cuBLAS falls back to an `_align1` kernel of
an older generation. That still uses Tensor Cores, so a yes-or-no check misses it, and it is about 5 times slower.

**Evidence.** The kernel's name gives an alignment below 8, or a misaligned matmul takes twice what its
arithmetic needs, or a convolution three times. The cost is its time less what an aligned kernel would take on
this device.

**Remedy.** Round the size up to a multiple of 64. ampdoctor can pad linear layers on the fly, with the same weights.

**False alarms.** Small layers, where the copies for padding cost more than alignment saves.
"""

from ampdoctor.record.profile import HALF, Operator, Role
from ampdoctor.record.results import Rewrite, Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, layers_of, total_ms
from ampdoctor.rules.rule import Repro, Rule
from ampdoctor.rules.wording import main_kernels, ms
from ampdoctor.traces.kernels import classify
from ampdoctor.traces.operators import convolution_shapes, matmul_sizes

# Fewer channels are the image's own, which the user cannot choose.
_FEWEST_CHANNELS = 9
# Where the kernel's name does not tell, an operator is slow at this multiple of what its arithmetic needs.
_TIMES_FLOOR = {"matmul": 2, "convolution": 3}
# Alignment gains up to this much.
_LARGEST_GAIN = 6


def check(evidence: Evidence) -> Claim | None:
    operators, cost = [], 0.0
    by_size: dict[int, float] = {}
    for operator in evidence.operators("matmul", "convolution") if evidence.profile.on_gpu else []:
        odd, floor = _odd_sizes(operator), evidence.floor_ms(operator)
        named = sum(ms for kernel, ms in operator.kernels.items() if (classify(kernel).alignment or 8) < 8)
        unnamed = not any(classify(kernel).alignment for kernel in operator.kernels)
        slow = operator.kind == "convolution" or not any("nvjet" in kernel for kernel in operator.kernels)
        inferred = (
            bool(odd) and unnamed and slow and floor is not None and operator.ms > _TIMES_FLOOR[operator.kind] * floor
        )
        if operator.dtype not in HALF or not (named > operator.ms / 2 or inferred):
            continue
        if operator.kind == "convolution" and operator.shapes and not odd:
            continue
        saving = max(0.0, operator.ms - (operator.ms / 2 if floor is None else max(floor, operator.ms / _LARGEST_GAIN)))
        operators.append(operator)
        cost += saving
        for size in odd:
            by_size[size] = by_size.get(size, 0.0) + saving
    if not evidence.matters(cost):
        return None
    if by_size:
        size = max(by_size, key=by_size.__getitem__)
        multiple = 64 if size > 256 else 8
        summary = f"A size of {size}, not a multiple of 8, forces slow {evidence.dtype} kernels."
        advice = f"Make that size {-(-size // multiple) * multiple}, and ignore or mask the extra entries."
    else:
        summary = f"Misaligned sizes or strides force slow {evidence.dtype} kernels."
        advice = "Round vocabulary, hidden and sequence sizes up to multiples of 8, or better 64."
    return RULE.claim(
        cost,
        summary,
        advice,
        operators=operators,
        evidence=[f"{main_kernels(operators, 1)} and its kind take {ms(total_ms(operators))} of each step."],
        trials=_trials(evidence, [op for op in operators if op.role is Role.LINEAR], advice),
    )


def _trials(evidence: Evidence, linear: list[Operator], advice: str) -> list[Trial]:
    if not linear:
        return []
    otherwise = f"Or, if the weights may change their shape: {advice[0].lower()}{advice[1:]}"
    return [
        *evidence.edit(
            Rewrite("padded-linear", layers=layers_of(linear)), f"Pad that size inside the layer. {otherwise}"
        ),
        Trial(use("pad-linear"), advice=f"{evidence.words.by_recipe('Pad that size on each call')} {otherwise}"),
    ]


def _odd_sizes(operator: Operator) -> set[int]:
    if sizes := matmul_sizes(operator):
        # Only the contiguous dimensions need alignment. In a forward pass the rows are the batch, and never are.
        candidates = sizes[1:] if operator.backward else sizes[2:]
        return {size for size in candidates if size % 8 and size > 1}
    shapes = convolution_shapes(operator)
    return {size for size in shapes[1][:2] if size % 8 and size >= _FEWEST_CHANNELS} if shapes else set()


RULE = Rule(
    "misaligned-shape",
    __doc__,
    check,
    before="head = nn.Linear(768, 50257)",
    after="head = nn.Linear(768, 50304)",
    repro=Repro.ALIGNED,
)
