"""The device has no fast arithmetic for this dtype, so it is emulated.

CPUs need AMX or AVX512-BF16 for bf16, and AMX-FP16 or AVX512-FP16 for fp16. NVIDIA GPUs need Volta or later for fp16,
the GTX 16 series excepted, and Ampere or later for bf16.

**Evidence.** The device's capability or CPU flags, together with heavy operators that are no faster than in fp32.
A CPU trace has no flags: there the rule needs a baseline, and operators at least twice as slow as in it.

**Remedy.** A dtype that the device has: fp16 on Volta and Turing, otherwise fp32.

**False alarms.** None is known. Half precision can still save memory on such a device.
"""

from ampdoctor.hardware.devices import supports
from ampdoctor.record.profile import HALF, HEAVY
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change
from ampdoctor.rules.evidence import Claim, Evidence, total_ms
from ampdoctor.rules.rule import Repro, Rule
from ampdoctor.rules.wording import ms

_NEEDS = {
    ("cpu", "bf16"): "AMX or AVX512-BF16",
    ("cpu", "fp16"): "AMX-FP16 or AVX512-FP16",
    ("cuda", "bf16"): "compute capability 8.0",
    ("cuda", "fp16"): "Tensor Cores",
}
# Where the CPU's flags are not known, emulation shows as at least this slowdown.
_EMULATED_RATIO = 2


def check(evidence: Evidence) -> Claim | None:
    dtype, device = evidence.dtype, evidence.device
    if dtype not in HALF or device is None or (device.kind, dtype) not in _NEEDS:
        return None
    supported = supports(device, dtype)
    operators = [operator for operator in evidence.operators(*HEAVY) if operator.dtype == dtype]
    paired = [operator for operator in operators if id(operator) in evidence.in_baseline]
    half_ms, fp32_ms = total_ms(paired), sum(evidence.in_baseline[id(operator)] for operator in paired)
    if supported or (
        supported is None and not (device.kind == "cpu" and paired and half_ms > _EMULATED_RATIO * fp32_ms)
    ):
        return None
    has_other = supports(device, evidence.other_half)
    casts = evidence.operators("cast")
    cost = half_ms - fp32_ms + total_ms(casts) if paired else total_ms(operators) / 2
    if has_other:
        in_other = sum(evidence.in_other_half.get(id(operator), operator.ms / 2) for operator in operators)
        cost = max(cost, total_ms(operators) - in_other)
    if not evidence.matters(cost):
        return None
    better = evidence.other_half if has_other else "fp32"
    name, needs = device.name or "CPU", _NEEDS[device.kind, dtype]
    if supported is None:
        summary = f"This CPU most likely emulates {dtype}; the trace does not say whether it has {needs}."
    else:
        summary = f"This {name} has no fast {dtype} arithmetic, which needs {needs}."
    facts = [f"Matmuls and convolutions take {ms(half_ms)} in {dtype}, and {ms(fp32_ms)} in fp32."] if paired else []
    if paired and total_ms(casts) > max(0.0, half_ms - fp32_ms):
        facts.append(f"Casts to and from {dtype} add {ms(total_ms(casts))}.")
    advice = f"Use {better} on this machine: {evidence.words.switch_to(better)}."
    if better == "fp32" and evidence.script and not evidence.script.half:
        advice = "Leave the script in fp32 on this machine."
    return RULE.claim(
        cost,
        summary,
        advice,
        operators=operators + casts,
        evidence=facts,
        trials=[Trial(Change(precision=better), decisive=True)],
    )


RULE = Rule(
    "no-hardware-support",
    __doc__,
    check,
    before="""\
with torch.autocast("cuda", torch.bfloat16):  # on a V100 or a T4
    y = model(x)
""",
    after="""\
with torch.autocast("cuda", torch.float16):
    y = model(x)
""",
    repro=Repro.OTHER_DTYPES,
)
