"""The "GPU activities" summary of nvprof, as text or CSV."""

import re

from ampdoctor.errors import BadInput
from ampdoctor.traces.tables import (
    Numbers,
    separator_of,
    skipped_rows_warning,
    split_cells,
    unlisted_us,
    unquoted_lines,
)
from ampdoctor.traces.timeline import Timeline, TimelineBuilder, WorkKind

_TYPE = "GPU activities"
_HEADER = re.compile(r"time ?\(%", re.I)
_USUAL_HEADER = "Time(%) Time Calls Avg Min Max Name"
_NEEDED = ("time(%)", "time", "calls", "name")
_END = re.compile(r"API calls|==\d+==|OpenACC|OpenMP")
_UNITS = ("ns", "us", "ms", "s")


def read(text: str) -> list[Timeline]:
    lines = [line for line in unquoted_lines(text) if line.strip()]
    # Text names the type in a table's first row, and CSV in every row.
    typed = {index for index, line in enumerate(lines) if _TYPE in line}
    starts = sorted(index for index in typed if index - 1 not in typed)
    # Before CUDA 9 there is no Type column, and the header follows the title.
    starts = starts or [index + 2 for index, line in enumerate(lines) if "Profiling result:" in line[:80]]
    bounds = zip(starts, [*starts[1:], len(lines)], strict=False)
    found = (_timeline(lines[max(0, start - 20) : start], lines[start:stop]) for start, stop in bounds)
    return [timeline for timeline in found if len(timeline.work) or timeline.warnings]


def _timeline(above: list[str], lines: list[str]) -> Timeline:
    header = next((line for line in reversed(above) if _HEADER.search(line)), _USUAL_HEADER)
    separator = separator_of(header)
    header = header.lower().replace("time (%", "time(%")
    titles = split_cells(header, separator) if separator else header.replace("type", "").split()
    titles = titles if separator or titles[-1] == "name" else _USUAL_HEADER.lower().split()

    def row_of(line: str) -> dict[str, str]:
        laid_out = line.replace(f"{_TYPE}:", "").split(None, len(titles) - 1)
        return dict(zip(titles, split_cells(line, separator) if separator else laid_out, strict=False))

    # CSV has bare numbers, with their units in a row below the header.
    units = (row_of(line).get("time") for line in [*reversed(above), *lines[:1]])
    unit = next((each for each in units if each in _UNITS), None)
    if separator and unit is None:
        raise BadInput("This nvprof CSV lacks its row of units, below the header. Pass nvprof's output unedited.")
    rows, skipped = [], 0
    for line in lines:
        row = row_of(line)
        if _END.search(line[:40]) or _END.search(row.get("type", "")):
            break
        if set(_NEEDED) <= row.keys() and all(Numbers.looks_like_one(row[title]) for title in _NEEDED[:3]):
            rows.append(row)
        elif Numbers.looks_like_one(row.get("time(%)", "")):
            skipped += 1
    numbers = Numbers((row["time"] for row in rows), always_has_decimals=True)
    builder, shares = TimelineBuilder(), []
    for row in rows:
        name, duration = row["name"].strip(), numbers.microseconds(row["time"], unit or "us")
        kind = {"[CUDA memcpy": WorkKind.COPY, "[CUDA memset": WorkKind.FILL}.get(name[:12], WorkKind.KERNEL)
        builder.add_kernel_total(name, duration, numbers.count(row["calls"]), kind)
        shares.append((duration, numbers.value(row["time(%)"])))
    timeline = builder.finish("nvprof", has_clock=False)
    timeline.unlisted_us = unlisted_us(shares)
    timeline.warnings += skipped_rows_warning(skipped)
    return timeline
