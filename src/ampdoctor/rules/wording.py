"""How figures and kernels are written."""

import math
import os
from collections.abc import Iterable

from ampdoctor.notebooks import line_text
from ampdoctor.record.profile import Operator, Place
from ampdoctor.record.script import Site
from ampdoctor.traces.kernels import short_name
from ampdoctor.traces.roles import CASTS


def ms(value: float, digits: int = 3) -> str:
    if value >= 10_000:
        return f"{number(value / 1000, digits)} s"
    return f"{number(value, digits)} ms"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{number(seconds, 2)} seconds"
    return f"{number(seconds / 3600, 2)} hours" if seconds >= 5400 else f"{number(seconds / 60, 2)} minutes"


def number(value: float, digits: int = 3) -> str:
    """With this many significant digits, never in exponent form."""
    if value <= 0 or not math.isfinite(value):
        return "0" if value == 0 else f"{value:.{digits}g}"
    return f"{value:.{min(4, max(0, digits - 1 - math.floor(math.log10(value))))}f}"


def times(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.1f}x" if ratio >= 1.15 else f"{ratio:.2f}x"


def main_kernels(operators: Iterable[Operator], count: int = 2) -> str:
    totals: dict[str, float] = {}
    for operator in operators:
        for kernel, kernel_ms in operator.kernels.items():
            totals[short_name(kernel)] = totals.get(short_name(kernel), 0.0) + kernel_ms
    return ", ".join(sorted(totals, key=lambda name: -totals[name])[:count])


def size(mb: float) -> str:
    return f"{number(mb / 1024)} GB" if mb >= 1024 else f"{number(mb, 3 if mb >= 100 else 2)} MB"


def line_of(site: Site) -> str:
    return line_text(os.path.basename(site[0]), site[1])


def operator_name(place: Place) -> str:
    return "a cast" if place.op in CASTS else (place.op or "an operator").lstrip("_")
