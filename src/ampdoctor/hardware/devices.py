"""What each device can do in each dtype."""

import re
from dataclasses import dataclass

from ampdoctor.record.profile import Device

# These report compute capability 7.5, yet have no Tensor Cores (TU116 and TU117).
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16\d\d|\bMX ?[45]50|\bT(400|500|550|600|1000|1200|2000)\b")
_CPU_FEATURES = {"bf16": {"amx_bf16", "avx512_bf16", "bf16"}, "fp16": {"amx_fp16", "avx512_fp16", "asimdhp"}}


@dataclass(frozen=True)
class Rates:
    """What large operators can be expected to reach, in TFLOP/s and TB/s."""

    fp32: float
    tf32: float | None
    half: float
    bandwidth: float

    def matmul_ms(self, flops: float, dtype: str = "half") -> float:
        rate = {"fp32": self.fp32, "tf32": self.tf32 or self.fp32}.get(dtype, self.half)
        return flops / rate / 1e9

    def transfer_ms(self, size_bytes: float) -> float:
        return size_bytes / self.bandwidth / 1e9


# Rounded dense peak rates, as upper bounds. First match wins.
_PEAK_RATES = [
    (r"B200", Rates(80, 1100, 2250, 8.0)),
    (r"H200", Rates(67, 495, 990, 4.8)),
    (r"H100.*PCIe", Rates(51, 378, 756, 2.0)),
    (r"H100|H800", Rates(67, 495, 990, 3.35)),
    (r"A100.*80GB|A800", Rates(19.5, 156, 312, 2.0)),
    (r"A100", Rates(19.5, 156, 312, 1.55)),
    (r"V100", Rates(15.7, None, 125, 0.9)),
    (r"\bT4\b", Rates(8.1, None, 65, 0.32)),
    (r"\bL4\b", Rates(30, 60, 121, 0.3)),
    (r"RTX 4090", Rates(83, 83, 165, 1.0)),
    (r"RTX 3090", Rates(36, 36, 71, 0.94)),
    (r"MI300X", Rates(163, 654, 1307, 5.3)),
]


def peak_rates(device: Device | None) -> Rates | None:
    if device is None or device.kind == "cpu":
        return None
    return next((rates for pattern, rates in _PEAK_RATES if re.search(pattern, device.name)), None)


def supports(device: Device | None, dtype: str) -> bool | None:
    """Whether the device has fast arithmetic for `dtype` (fp16, bf16 or tf32); None when that is not known."""
    if device is None:
        return None
    if device.kind == "cpu":
        if dtype == "tf32":
            return False
        return None if device.features is None else bool(_CPU_FEATURES[dtype] & set(device.features))
    if device.kind != "cuda" or device.capability is None:
        return None
    if dtype != "fp16":
        return device.capability >= (8, 0)
    if device.capability == (7, 5) and _TURING_WITHOUT_TENSOR_CORES.search(device.name):
        return False
    # The P100 has no Tensor Cores, but its ordinary cores run fp16 at twice the rate.
    return device.capability >= (7, 0) or device.capability == (6, 0)


def preferred_half(device: Device) -> str:
    if device.kind == "cpu" or supports(device, "bf16") is not False:
        return "bf16"
    return "fp16"


# First match wins.
_CAPABILITIES = [
    (r"RTX 50\d\d(?! Ada)(?<!5000)|RTX PRO .*Blackwell", (12, 0)),
    (r"\bG?B[123]00\b", (10, 0)),
    (r"\b(H100|H200|H800|H20|GH200)\b", (9, 0)),
    (r"RTX 40[5-9]0|\bL(4|20|40S?)\b|Ada\b", (8, 9)),
    (r"\bA(100|800|30)\b", (8, 0)),
    (r"RTX 30[5-9]0|RTX A\d{3,4}|\bA(2|10G?|16|40)\b", (8, 6)),
    (r"RTX 20[6-8]0|GTX 16\d\d|\bT(4|400|600|1000|1200|2000)\b|Quadro RTX|TITAN RTX|\bMX ?[45]50", (7, 5)),
    (r"V100|TITAN V", (7, 0)),
    (r"P100", (6, 0)),
    (r"GTX 10[5-8]0|\bP(4|40|\d000)\b|TITAN X(p| \(Pascal\))|\bMX ?[123]50", (6, 1)),
    (r"GTX 9\d\d|\bM[46]0\b|TITAN X", (5, 2)),
    (r"\bK(20|40|80)[cm]?\b", (3, 5)),
]


def capability_of(name: str) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU, from its name."""
    return next((capability for pattern, capability in _CAPABILITIES if re.search(pattern, name, re.I)), None)
