"""Reads tables as people save and paste them: quoted, indented, with any separator and number format."""

import csv
import re
from collections.abc import Iterable, Iterator

from ampdoctor.errors import BadInput
from ampdoctor.text import without_colours

_NUMBER = re.compile(r"([-+]?[\d.,][\d.,'’\s]*(?:[eE][-+]?\d+)?)\s*(%|ns|[uµμ]s|ms|s)?")  # noqa: RUF001
_GROUPING = re.compile(r"['’\s]")  # noqa: RUF001
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6}
_QUOTING = re.compile(r"^(?: ?> ?)+")
_LARGEST_COUNT = 2**53
_UNLISTED_SHARE = 0.05  # less may be rounding


def unquoted_lines(text: str) -> list[str]:
    text = without_colours(text).replace("\u00a0", " ").replace("\u202f", " ")
    return [_QUOTING.sub("", line) for line in text.split("\n")]


def separator_of(header: str) -> str | None:
    """None for a table that is laid out with spaces."""
    counts = {separator: header.count(separator) for separator in "\t;,|"}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] >= 2 else None


def split_cells(line: str, separator: str | None = None) -> list[str]:
    separator = separator or separator_of(line)
    if separator is None:
        return re.split(r"\s{2,}|\t", line.strip())
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


class Numbers:
    """Parses one table's numbers. Its decimal mark is settled once, from all the cells."""

    def __init__(self, cells: Iterable[str], always_has_decimals: bool = False) -> None:
        commas = points = 0
        for cell in cells:
            if not (match := _NUMBER.fullmatch(cell.strip())):
                continue
            digits = _GROUPING.sub("", match[1])
            if last := re.search(r"([.,])(\d*)(?:[eE].*)?$", digits):
                grouping = digits.count(last[1]) > 1
                could_be_either = len(last[2]) == 3 and not {",", "."} <= set(digits) and not digits.startswith("0")
                if grouping or always_has_decimals or not could_be_either:
                    is_comma = (last[1] == ",") != grouping
                    commas, points = commas + is_comma, points + (not is_comma)
        self._decimal, self._thousands = (",", ".") if commas > points else (".", ",")

    @staticmethod
    def looks_like_one(cell: str) -> bool:
        return _NUMBER.fullmatch(cell.strip()) is not None and any(char.isdigit() for char in cell)

    def value(self, cell: str) -> float:
        match = _NUMBER.fullmatch(cell.strip())
        digits = _GROUPING.sub("", match[1]) if match else ""
        try:
            return float(digits.replace(self._thousands, "").replace(self._decimal, "."))
        except ValueError:
            raise BadInput(f"{cell!r} in the table is not a number. Pass the profiler's output unedited.") from None

    def count(self, cell: str) -> int:
        grouped = re.fullmatch(r"\d{1,3}([.,]\d{3})+", cell.strip())
        value = float(re.sub(r"\D", "", cell)) if grouped else self.value(cell)
        if not 0 <= value < _LARGEST_COUNT:
            raise BadInput(f"{cell!r} in the table is not a count of calls. Pass the profiler's output unedited.")
        return int(value)

    def microseconds(self, cell: str, default_unit: str = "us") -> float:
        match = _NUMBER.fullmatch(cell.strip())
        unit = match[2] if match and match[2] in _MICROSECONDS else default_unit
        return self.value(cell) * _MICROSECONDS[unit]


def skipped_rows_warning(count: int) -> list[str]:
    if not count:
        return []
    return [f"{count} of the table's rows are cut off or unreadable and were left out. Copy the table again."]


def unlisted_us(rows: list[tuple[float, float]]) -> float:
    """The time of the rows that a paste leaves out. `rows` holds the time and the percentage of each that it has."""
    time, percent = max(rows, default=(0.0, 0.0))
    if not 0 < percent <= 100:
        return 0.0
    total, listed_us = 100 * time / percent, sum(each for each, _ in rows)
    # Some profilers cut their percentages down to whole numbers.
    doubt = max(_UNLISTED_SHARE, 1 / percent if all(each.is_integer() for _, each in rows) else 0.0)
    return total - listed_us if listed_us < (1 - min(doubt, 0.5)) * total else 0.0


def sections(lines: list[str], starts: list[int]) -> Iterator[tuple[str, list[str]]]:
    """The line at each start, and those up to the next."""
    for start, stop in zip(starts, [*starts[1:], len(lines)], strict=False):
        yield lines[start], lines[start + 1 : stop]
