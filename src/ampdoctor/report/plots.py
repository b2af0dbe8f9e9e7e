"""The page's plots of memory, error and range, as points in a box of 100 by 100."""

import math
from dataclasses import dataclass, field

from ampdoctor.record.numbers import LIMITS
from ampdoctor.record.run import Record
from ampdoctor.report.document import memory_ledgers, module_text, place_text
from ampdoctor.rules.wording import number, operator_name, size

_MOST_BARS = 60
_ERROR_DECADES = (-4, 0)
_RANGE_DECADES = (-2, 5)


@dataclass
class Column:
    height: float
    title: str
    is_notable: bool


@dataclass
class Plot:
    title: str
    caption: str
    ticks: list[tuple[float, str]]  # by height
    lines: list[tuple[str, str]] = field(default_factory=list)  # a label, and the points of a polyline
    columns: list[Column] = field(default_factory=list)


def plots_of(record: Record) -> list[Plot]:
    return [plot for plot in (_memory(record), _errors(record), _ranges(record)) if plot]


def _memory(record: Record) -> Plot | None:
    curves = [(label, ledger.curve) for label, ledger in memory_ledgers(record) if len(ledger.curve) > 1]
    top = max((max(curve) for _, curve in curves), default=0.0)
    if not top:
        return None
    lines = [
        (
            label,
            " ".join(f"{100 * at / (len(curve) - 1):.1f},{100 - 100 * mb / top:.1f}" for at, mb in enumerate(curve)),
        )
        for label, curve in curves
    ]
    ticks = [(height, size(top * height / 100)) for height in (0.0, 50.0, 100.0)]
    return Plot("Memory over a step", "Tensors in use, from the step's first operator to its last.", ticks, lines)


def _errors(record: Record) -> Plot | None:
    inspection = record.numbers and (record.numbers.early or record.numbers.latest)
    if not (inspection and inspection.errors):
        return None
    path, worst = max(inspection.errors, key=lambda each: each[1])
    columns = [
        Column(_height(error, _ERROR_DECADES), f"{module_text(name)}: {number(100 * error, 2)}%", error > 0.05)
        for name, error in inspection.errors
    ]
    ticks = [(_height(10.0**power, _ERROR_DECADES), f"{100 * 10.0**power:g}%") for power in (-4, -3, -2, -1, 0)]
    caption = (
        "Each layer's output against fp32, in the order in which they finish. The largest error is "
        f"{number(100 * worst, 2)}%, in {module_text(path)}."
    )
    return Plot("Error by layer", caption, ticks, columns=_thinned(columns))


def _ranges(record: Record) -> Plot | None:
    inspection = record.numbers and record.numbers.latest
    nearest = inspection and inspection.nearest_limit
    if not (inspection and nearest):
        return None
    limit = LIMITS["fp16"]
    columns = [
        Column(
            _height(each.largest, _RANGE_DECADES),
            f"{operator_name(each.place)} at {place_text(each.place, record.folder)}: {number(each.largest)}",
            each.headroom < 16,
        )
        for each in inspection.ranges
    ]
    ticks = [
        (_height(value, _RANGE_DECADES), label)
        for value, label in ((0.01, "0.01"), (1, "1"), (100, "100"), (limit, "fp16's limit"))
    ]
    caption = (
        f"The largest value of each operator in {nearest.dtype}, in the order in which they run. "
        f"The largest, from {operator_name(nearest.place)}, is {number(nearest.largest)}."
    )
    return Plot(
        "Range by layer", caption + " bf16 reaches 3e38." * (nearest.dtype == "bf16"), ticks, columns=_thinned(columns)
    )


def _height(value: float, decades: tuple[int, int]) -> float:
    low, high = decades
    return 100 * min(1.0, max(0.0, (math.log10(max(value, 1e-30)) - low) / (high - low)))


def _thinned(columns: list[Column]) -> list[Column]:
    """The highest stands for its neighbours."""
    width = -(-len(columns) // _MOST_BARS)
    return [max(columns[at : at + width], key=lambda column: column.height) for at in range(0, len(columns), width)]
