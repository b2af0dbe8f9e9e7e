"""An operator leaves the tuned library in this dtype, build or setting.

A convolution that drops out of cuDNN runs as im2col and a GEMM for each sample. A bf16 depthwise convolution gets
PyTorch's own kernel where fp16 gets cuDNN's. A recurrent layer without cuDNN launches kernels for every time step.
A convolution whose kernel covers its whole input, as in a patch embedding, is faster as a linear layer.

**Evidence.** The operator or kernel that ran; or, with a baseline, a matmul or convolution of aligned sizes that takes
1.5 times as long as in fp32. The launches and misaligned GEMMs inside a fallback count as its cost.

**Remedy.** Undo the setting that causes it, use the other half dtype, keep that module in fp32, or upgrade.

**False alarms.** For a few shapes the generic kernel is the best there is. `run` then finds no gain and says so.
"""

import re
from statistics import median_low

from ampdoctor.frameworks.words import sentence
from ampdoctor.hardware.defects import known_slow_operator
from ampdoctor.hardware.devices import supports
from ampdoctor.record.profile import HALF, HEAVY, Operator, Role
from ampdoctor.record.results import Rewrite, Trial
from ampdoctor.record.setting import Change, use
from ampdoctor.rules.evidence import Claim, Evidence, layers_of, place_of, total_ms
from ampdoctor.rules.rule import Repro, Rule
from ampdoctor.rules.wording import main_kernels, ms
from ampdoctor.traces.kernels import classify
from ampdoctor.traces.operators import convolution_shapes, covers_whole_input, image_index, matmul_sizes
from ampdoctor.traces.pairing import pair_operators

_DEPTHWISE = "PyTorch's own depthwise kernel"
_NOUNS = {
    "convolution": "convolutions",
    "rnn": "recurrent layers",
    "matmul": "matmuls",
    "attention": "attention layers",
}
_SLOWER = 1.5
_NO_FASTER = 0.9
_MOST_MODULES = 8
_IM2COL = "im2col + GEMM"
_NHWC_ARGUMENT = re.compile(r"cudnnTensorFormat_t[=)]1")
# Very short kernels differ by more than `_SLOWER` from run to run.
_SHORTEST_MS = 0.02
# A tuned convolution launches no more kernels than this.
_USUAL_LAUNCHES = 4


def check(evidence: Evidence) -> Claim | None:
    if not evidence.words.has_kernels:
        return _slower_by_name(evidence)
    if claim := _whole_input(evidence):
        return claim
    slower = _slower(evidence)
    paths: dict[tuple[str, str | None], list[Operator]] = {}
    for operator in evidence.operators(*HEAVY):
        path = _path(operator) if evidence.profile.on_gpu else None
        if operator.dtype in HALF and (path or id(operator) in slower):
            paths.setdefault((operator.kind, path), []).append(operator)
    if not paths:
        return None
    (_, path), operators = max(paths.items(), key=lambda item: _cost(evidence, item[1]))
    if operators[0].kind == "rnn":
        operators += _time_steps(evidence, operators)
    cost = _cost(evidence, operators)
    if not evidence.matters(cost):
        return None

    noun = _NOUNS[operators[0].kind]
    summary = (
        f"Your {evidence.dtype} {noun} run in {path}"
        if path
        else f"Your {evidence.dtype} {noun} get slower kernels than in {slower[id(operators[0])]}"
    )
    because, advice, trials = _cause(evidence, operators, path)
    facts = [
        f"They take {ms(total_ms(operators))} in {sum(op.launches for op in operators):,.0f} launches: "
        f"{main_kernels(operators)}."
    ]
    if not evidence.profile.on_gpu:
        facts = [f"They take {ms(total_ms(operators))}."]
    for name, others in (("fp32", evidence.in_baseline), (evidence.other_half, evidence.in_other_half)):
        if all(id(operator) in others for operator in operators):
            facts.append(f"In {name} they take {ms(sum(others[id(operator)] for operator in operators))}.")
    return RULE.claim(
        cost, f"{summary}{because}.", advice, operators=operators, evidence=facts, trials=trials, idle_before=operators
    )


def _whole_input(evidence: Evidence) -> Claim | None:
    operators = (
        list(filter(covers_whole_input, evidence.operators("convolution", "layout"))) if evidence.profile.on_gpu else []
    )
    as_linear_ms = sum(evidence.floor_ms(op) or op.ms / 2 for op in operators if op.kind == "convolution")
    cost = total_ms(operators) - as_linear_ms
    if not evidence.matters(cost):
        return None
    advice = "Use the same weights as a linear layer on the flattened input."
    return RULE.claim(
        cost,
        "A convolution whose kernel covers its whole input is a linear layer, and gets far slower kernels than one.",
        advice,
        operators=operators,
        evidence=[f"It takes {ms(total_ms(operators))}: {main_kernels(operators)}."],
        trials=evidence.edit(Rewrite("convolution-as-linear", layers=layers_of(operators))),
    )


def _path(operator: Operator) -> str | None:
    if operator.role is Role.IM2COL_CONVOLUTION:
        return _IM2COL
    by_path: dict[str | None, float] = {}
    for kernel, kernel_ms in operator.kernels.items():
        path = classify(kernel).fallback
        by_path[path] = by_path.get(path, 0.0) + kernel_ms
    path = max(by_path, key=by_path.__getitem__, default=None)
    shapes = convolution_shapes(operator)
    # A 2-D depthwise convolution reaches cuDNN in channels_last, which makes it memory-layout's.
    return None if path == _DEPTHWISE and shapes and len(shapes[0]) == 4 and shapes[0][2] > 1 else path


def _slower(evidence: Evidence) -> dict[int, str]:
    """By id, the operators of aligned sizes that are clearly slower than in another dtype, and that dtype."""
    gpu = evidence.environment.gpu
    alike: dict[str, list[Operator]] = {}
    for operator in evidence.operators("matmul", "convolution", "rnn") if not (gpu and gpu.other_processes) else []:
        sizes = matmul_sizes(operator) or ()
        if (
            operator.shapes
            and operator.ms > _SHORTEST_MS * operator.calls
            and not any(size % 8 for size in sizes[1:] if size > 1)
        ):
            alike.setdefault(f"{operator.name}{operator.shapes}", []).append(operator)
    found = {}
    for operators in alike.values():
        references = {evidence.other_half: evidence.in_other_half, "fp32": evidence.in_baseline}
        if operators[0].kind == "matmul":
            del references[evidence.other_half]  # both half types get the same family of GEMM kernels
        for name, others in references.items():
            # The median over layers of one shape, since any single kernel may have been held up.
            ratios = [operator.ms / others[id(operator)] for operator in operators if others.get(id(operator))]
            if ratios and median_low(ratios) > _SLOWER:
                found.update(dict.fromkeys(map(id, operators), name))
    return found


def _time_steps(evidence: Evidence, cells: list[Operator]) -> list[Operator]:
    """The small matmuls and glue that are launched once for each call of a cell."""
    calls = max(cell.calls for cell in cells)
    modules = {cell.module for cell in cells}
    others = [op for op in evidence.operators() if op.kind != "rnn"]
    return [op for op in others if op.module in modules and (op.module is not None or op.calls >= calls / 4)]


def _cost(evidence: Evidence, operators: list[Operator]) -> float:
    cost = 0.0
    for operator in operators:
        # The other half type shows what the library can do, unless that is switched off for all of them.
        is_bounded = id(operator) in evidence.in_other_half and not _is_cudnn_off(evidence)
        measured = [
            found[id(operator)] for found in (evidence.in_baseline, evidence.in_other_half) if id(operator) in found
        ]
        # fp32 may be on a generic kernel too, and then says little about what is possible.
        floor = evidence.floor_ms(operator)
        estimated = [] if is_bounded or _path(operator) is None else [max(2 * (floor or 0), operator.ms / 3)]
        cost += max(0.0, operator.ms - min(measured + estimated, default=operator.ms))
        if operator.launches > _USUAL_LAUNCHES * operator.calls or operator.kind != "convolution":
            cost += operator.idle_ms
    return cost


def _is_cudnn_off(evidence: Evidence) -> bool:
    return evidence.environment.settings.get("cudnn_enabled") is False


def _may_gain(operators: list[Operator], others: dict[int, float]) -> bool:
    """False where these operators were measured in another dtype, and are no faster there."""
    return sum(others.get(id(operator), 0.0) for operator in operators) < _NO_FASTER * total_ms(operators)


def _cause(evidence: Evidence, operators: list[Operator], path: str | None) -> tuple[str, str, list[Trial]]:
    environment, script, words = evidence.environment, evidence.script, evidence.words
    if path and _is_cudnn_off(evidence):
        trial = Trial(use("cudnn", enabled=True))
        return ", because cuDNN is switched off", words.enable_cudnn, [trial]
    variable = "TORCH_CUDNN_V8_API_DISABLED"
    if path and evidence.dtype == "bf16" and environment.variables.get(variable) == "1":
        return f", not cuDNN, because {variable}=1", words.unset(variable), [Trial(Change(env={variable: None}))]

    trials, options = [], []
    has_failed = evidence.is_live and evidence.other_half not in evidence.variants
    is_usable = supports(evidence.device, evidence.other_half) is not False and not has_failed
    if is_usable and _may_gain(operators, evidence.in_other_half):
        options.append(f"use {evidence.other_half}: {words.switch_to(evidence.other_half)}")
        trials.append(Trial(Change(precision=evidence.other_half), advice=sentence(options[0])))
    modules = layers_of(operators)
    fp32_may_gain = _may_gain(operators, evidence.in_baseline)
    if fp32_may_gain and script and not script.casts_weights and 0 < len(modules) <= _MOST_MODULES:
        trials.append(Trial(use("fp32-modules", modules=modules), advice=words.by_recipe("Keep those layers in fp32")))
    is_3d = any(len(op.shapes[0]) == 5 for op in operators if op.shapes)
    # torch 2.9 keeps a half-precision Conv3d out of cuDNN only in the contiguous layout.
    if path != _DEPTHWISE and (path != _IM2COL or is_3d) and operators[0].kind == "convolution":
        untried = [words.enable_autotuning] * (path != _IM2COL and not environment.settings.get("cudnn_benchmark"))
        if total_ms(filter(_is_channels_last, operators)) < total_ms(operators) / 2:
            trials.append(Trial(use("channels-last"), advice=words.channels_last(is_3d)))
            untried.insert(0, words.channels_last_3d_name if is_3d else words.channels_last_name)
        options += [f"try {' and '.join(untried)}"] * bool(untried)
    if path != _DEPTHWISE and fp32_may_gain:
        options.append(f"keep those layers in fp32, or {words.upgrade}")
    if path == _IM2COL and not evidence.is_live:
        options.insert(0, f"check that cuDNN is enabled and {variable} is unset")
    advice = "; or ".join(options) or ("keep those layers in fp32" if fp32_may_gain else words.upgrade)
    return ", not cuDNN" if path in (_DEPTHWISE, _IM2COL) else "", sentence(advice), trials


def _is_channels_last(operator: Operator) -> bool:
    index = image_index(operator)
    if len(operator.strides) > index and len(operator.strides[index]) > 3:
        return operator.strides[index][1] == 1
    return any(_NHWC_ARGUMENT.search(kernel) for kernel in operator.kernels)


def _slower_by_name(evidence: Evidence) -> Claim | None:
    """MXNet records names alone, so all that can be said is which operator got slower."""
    pairs = pair_operators(evidence.baseline, evidence.profile) if evidence.baseline else []
    slower = [
        pair
        for pair in pairs
        if pair.baseline
        and pair.half
        and pair.half[0].kind != "cast"
        and pair.half_ms > _SLOWER * pair.baseline_ms
        and evidence.matters(pair.half_ms - pair.baseline_ms)
    ]
    if not slower:
        return None
    slower.sort(key=lambda pair: pair.baseline_ms - pair.half_ms)
    names = [pair.half[0].name for pair in slower]
    known = [text for name in names if (text := known_slow_operator(evidence.profile.framework, name))]
    return RULE.claim(
        sum(pair.half_ms - pair.baseline_ms for pair in slower),
        f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} slower in half precision than in the baseline.",
        known[0]
        if known
        else "Cast to float32 around them, or try a newer build. This profile does not show their kernels.",
        operators=[operator for pair in slower for operator in pair.half],
        where=place_of(evidence.script.site) if evidence.script else None,
        evidence=[f"{pair.half[0].name}: {ms(pair.half_ms)} against {ms(pair.baseline_ms)}." for pair in slower[:5]],
        trials=[Trial(Change(precision="fp32"), advice=f"Use fp32: {evidence.words.switch_to('fp32')}.")]
        * evidence.is_live,
    )


RULE = Rule(
    "fallback-kernel",
    __doc__,
    check,
    before="""\
os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "1"  # bf16 convolutions leave cuDNN
with torch.autocast("cuda", torch.bfloat16):
    y = conv(x)
""",
    after="""\
with torch.autocast("cuda", torch.bfloat16):
    y = conv(x)
""",
    explains_idle=True,
    repro=Repro.OTHER_DTYPES,
)
