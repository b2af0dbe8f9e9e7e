"""What each device can do in each dtype."""

import csv
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ampdoctor.record.profile import Device

# With one of these words, a name is another chip than without.
_VARIANTS = {"ti", "super", "laptop", "nvl", "sff", "d"}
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


@dataclass(frozen=True)
class _Card:
    """A row of devices.csv. docs/hardware.md explains the columns and names the sources."""

    words: frozenset[str]
    capability: tuple[int, int] | None  # None for AMD's
    rates: Rates | None


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z0-9]+", re.sub(r"max-q|mobile", "laptop", name.lower())))


@cache
def _cards() -> list[_Card]:
    cards = []
    for row in csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines()):
        major, _, minor = row["capability"].partition(".")
        capability, rates = (int(major), int(minor)) if major else None, None
        if row["fp32"]:
            half = float(row["half"] or row["fp32"])
            has_tf32 = capability >= (8, 0) if capability else row["name"].startswith("MI300")
            rates = Rates(float(row["fp32"]), half / 2 if has_tf32 else None, half, float(row["bandwidth"]))
        cards.append(_Card(_words(row["name"]), capability, rates))
    return cards


def _card(name: str) -> _Card | None:
    """The row that shares the most words with the name. A part made only for laptops does not always say so."""
    words = _words(name.partition(" MIG ")[0])
    fitting = (card for card in _cards() if card.words - {"laptop"} <= words)
    return max(fitting, key=lambda card: (len(card.words & words), -len(card.words)), default=None)


def peak_rates(device: Device | None) -> Rates | None:
    """Upper bounds. None for a card, or a variant of one, that the table lacks."""
    card = _card(device.name) if device and device.kind != "cpu" else None
    if device is None or card is None or card.rates is None or (_words(device.name) - card.words) & _VARIANTS:
        return None
    rates, mig = card.rates, re.search(r" MIG (?:\d+c\.)?(\d+)g\.", device.name)
    if mig is None:
        return rates
    # The largest cards divide into seven parts of the processors and eight of the memory, and the others into four.
    parts, is_largest = int(mig[1]), "a30" not in card.words and "rtx" not in card.words
    share, memory = (parts / 7, min(1.0, (parts + 1) / 8)) if is_largest else (parts / 4, parts / 4)
    return Rates(rates.fp32 * share, rates.tf32 and rates.tf32 * share, rates.half * share, rates.bandwidth * memory)


def capability_of(name: str) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU, from its name."""
    card = _card(name)
    return card.capability if card else None


def supports(device: Device | None, dtype: str) -> bool | None:
    """Whether the device has fast arithmetic for `dtype` (fp16, bf16 or tf32); None when that is not known."""
    if device is None:
        return None
    if device.kind == "cpu":
        if dtype == "tf32":
            return False
        return None if device.features is None else bool(_CPU_FEATURES[dtype] & set(device.features))
    card = _card(device.name)
    if device.kind == "rocm" and card and dtype != "tf32":
        return True
    if device.kind != "cuda" or device.capability is None:
        return None
    if dtype != "fp16":
        return device.capability >= (8, 0)
    # Some Turing cards have no Tensor Cores. Nor does the P100's fast fp16 count, since it cannot accumulate in fp32.
    return device.capability >= (7, 0) and not (card and card.rates and card.rates.half == card.rates.fp32)


def preferred_half(device: Device) -> str:
    if device.kind == "cpu" or supports(device, "bf16") is not False:
        return "bf16"
    return "fp16"
