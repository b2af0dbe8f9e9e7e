"""Attention writes its whole score matrix to memory: it is written by hand, or SDPA falls to its math path.

Autocast runs softmax in fp32, so the scores are also cast up and down again, and an odd sequence length misaligns
both matrix products. A fused kernel has none of these costs.

**Evidence.** A batched product that makes an L x S matrix, a softmax over it and a product that consumes it; or
the math path's own operator. The cost is every operator that touches a tensor of that size, less an
estimate for the fused kernel. It needs shapes.

**Remedy.** `F.scaled_dot_product_attention`, which `run` tries on a copy, with your scale, mask and dropout.
For the math path: four dimensions, a head size that is a multiple of 8
and at most 256, a contiguous last dimension, and no fused backend switched off.

**False alarms.** Code that needs the attention weights themselves.
"""

from math import prod

from ampdoctor.frameworks.words import Words
from ampdoctor.record.profile import Operator, Role
from ampdoctor.record.results import Rewrite, Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, places_of, sites_of, total_ms
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms
from ampdoctor.traces.operators import flops, matmul_sizes

# Fused attention reaches about a fifth of the peak rate, counting only the products that the unfused form does.
_FUSED_EFFICIENCY = 0.2
# Where no rates are known: how much faster a fused kernel is.
_GAIN_ON_GPU, _GAIN_ON_CPU = 4, 1.5


def check(evidence: Evidence) -> Claim | None:
    return _math_path(evidence) or _by_hand(evidence)


def _by_hand(evidence: Evidence) -> Claim | None:
    operators = evidence.operators()
    # On a device that emulates the dtype, an earlier rule has claimed the products.
    products = {sizes for op in evidence.profile.operators if not op.backward and (sizes := matmul_sizes(op))}
    made = {(batch, rows, columns) for batch, rows, _, columns in products}
    consumed = {sizes[:3] for sizes in products}
    softmaxes = [op for op in operators if op.role is Role.SOFTMAX and op.shapes and len(op.shapes[0]) >= 3]
    softmaxes = [op for op in softmaxes if _matrix(op.shapes[0]) in made & consumed]
    scores = {_matrix(op.shapes[0]) for op in softmaxes}
    scores |= {(batch, columns, rows) for batch, rows, columns in scores}

    def touches_scores(operator: Operator) -> bool:
        sizes = matmul_sizes(operator)
        makes = sizes is not None and (sizes[0], sizes[1], sizes[3]) in scores
        return makes or any(len(shape) >= 3 and _matrix(shape) in scores for shape in operator.shapes)

    # Where the head size equals the sequence length, other operators have that shape too.
    modules = {op.module for op in softmaxes}
    involved = [op for op in operators if touches_scores(op) and op.kind != "attention" and _is_near(op, modules)]
    if evidence.rates and involved:
        arithmetic = sum(flops(operator) or 0.0 for operator in involved)
        fused_ms = min(total_ms(involved), evidence.rates.matmul_ms(arithmetic) / _FUSED_EFFICIENCY)
    else:
        # The gain holds for attention as a whole, so products that an earlier rule claimed count with their fp32 time.
        claimed = [op for op in evidence.profile.operators if id(op) in evidence.claimed and op.kind == "matmul"]
        products_ms = sum(evidence.in_baseline.get(id(op), 0.0) for op in claimed if touches_scores(op))
        gain = _GAIN_ON_GPU if evidence.profile.on_gpu else _GAIN_ON_CPU
        fused_ms = max(0.0, (total_ms(involved) + products_ms) / gain - products_ms)
    cost = total_ms(involved) - fused_ms
    if not evidence.matters(cost):
        return None
    shape = " x ".join(map(str, softmaxes[0].shapes[0]))
    advice = evidence.words.fused_attention
    if evidence.script and "transformers" in evidence.environment.versions:
        advice += evidence.words.fused_attention_in_transformers
    rewrite = Rewrite("fused-attention", sites_of(softmaxes), dimensions=len(softmaxes[0].shapes[0]))
    trials = evidence.edit(rewrite, evidence.words.fused_attention)
    if any(op.role is Role.MEAN and op.shapes and len(op.shapes[0]) == 4 for op in involved):
        advice, trials = evidence.words.attention_without_weights, []
    return RULE.claim(
        cost,
        f"Attention is computed step by step, so its {shape} scores pass through memory several times.",
        advice,
        operators=involved,
        where=places_of(softmaxes),
        evidence=[
            f"Operators on the scores take {ms(total_ms(involved))}; a fused kernel would save about {ms(cost, 2)}."
        ],
        trials=trials,
    )


def _matrix(shape: list[int]) -> tuple[int, int, int]:
    return prod(shape[:-2]), shape[-2], shape[-1]


def _is_near(operator: Operator, modules: set[str | None]) -> bool:
    if operator.module is None or None in modules:
        return True
    parents = {str(module).rpartition(".")[0] for module in modules}
    return operator.module in modules | parents or operator.module.rpartition(".")[0] in modules | parents


def _math_path(evidence: Evidence) -> Claim | None:
    operators = [op for op in evidence.operators("attention") if op.role is Role.UNFUSED_ATTENTION]
    cost = (1 - 1 / _GAIN_ON_GPU) * total_ms(operators)
    if not evidence.profile.on_gpu or not evidence.matters(cost):
        return None
    forward = next((op for op in operators if not op.backward), operators[0])
    off = [
        name for name in ("flash", "mem_efficient") if evidence.environment.settings.get(f"{name}_attention") is False
    ]
    reason, advice = _refusal(forward, evidence.words)
    trial = use("reshape-attention")
    if off:
        reason, advice = "the fused backends are switched off", "Remove the call that disables them."
        trial = use("attention-backend", **dict.fromkeys(off, True))
    return RULE.claim(
        cost,
        f"{evidence.words.attention_function} falls to its slow math path, in fp32"
        f"{f', because {reason}' if reason else ''}.",
        advice,
        operators=operators,
        evidence=[f"It takes {ms(total_ms(operators))}; a fused kernel takes about a quarter of that."],
        trials=[
            Trial(trial, advice=None if off else f"{advice} {evidence.words.by_recipe('That can be done on the fly')}")
        ],
    )


def _refusal(operator: Operator, words: Words) -> tuple[str | None, str]:
    if len(operator.shapes) >= 3:
        query, key, _ = operator.shapes[:3]
        if len(query) != 4:
            return f"its inputs have {len(query)} dimensions", "Reshape them to (batch, heads, length, head size)."
        if any(strides and strides[-1] != 1 for strides in operator.strides[:3]):
            return "its inputs' last dimension is not contiguous", words.make_contiguous
        if query[-1] % 8:
            return f"the head size is {query[-1]}", f"Use a head size of {-(-query[-1] // 8) * 8}, a multiple of 8."
        if key[:2] != query[:2]:
            return "keys and queries differ in batch size or head count", "Expand k and v to the shape of q."
    return None, words.ask_why_unfused


RULE = Rule(
    "unfused-attention",
    __doc__,
    check,
    before="""\
scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
y = scores.softmax(-1) @ v
""",
    after="y = F.scaled_dot_product_attention(q, k, v)",
)
