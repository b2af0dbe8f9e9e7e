"""The "GPU activities" summary of nvprof, as text or CSV."""

import re

from ampdoctor.errors import BadInput
from ampdoctor.traces.tables import Numbers, separator_of, skipped_rows_warning, split_cells, unquoted_lines
from ampdoctor.traces.timeline import Timeline, TimelineBuilder, WorkKind

_COLUMNS = 7  # Time(%), Time, Calls, Avg, Min, Max, Name
_END = re.compile(r"API calls|==\d+==|OpenACC|OpenMP")


def read(text: str) -> Timeline | None:
    lines = unquoted_lines(text)
    start = next((index for index, line in enumerate(lines) if "GPU activities" in line[:80]), None)
    if start is None:
        return None
    header = next((line for line in reversed(lines[:start]) if re.search(r"time ?\(%", line, re.I)), "")
    separator = separator_of(header)
    # CSV has bare numbers, with their units in a row below the header.
    above = [split_cells(line, separator)[2:3] for line in lines[max(0, start - 20) : start]]
    unit = next((cell[0] for cell in reversed(above) if cell in (["ns"], ["us"], ["ms"], ["s"])), None)
    if separator and unit is None:
        raise BadInput("This nvprof CSV lacks its row of units, below the header. Pass nvprof's output unedited.")
    rows, skipped = [], 0
    for line in lines[start:]:
        if _END.search(line[:40]):
            break
        if separator:
            cells = split_cells(line, separator)[1 : 1 + _COLUMNS]
        else:
            cells = line.replace("GPU activities:", "").split(None, _COLUMNS - 1)
        if len(cells) == _COLUMNS and all(Numbers.looks_like_one(cell) for cell in cells[:3]):
            rows.append(cells)
        elif cells and Numbers.looks_like_one(cells[0]):
            skipped += 1
    numbers = Numbers((row[1] for row in rows), always_has_decimals=True)
    builder = TimelineBuilder()
    for _, total, calls, *_, name in rows:
        name = name.strip()
        kind = {"[CUDA memcpy": WorkKind.COPY, "[CUDA memset": WorkKind.FILL}.get(name[:12], WorkKind.KERNEL)
        builder.add_kernel_total(name, numbers.microseconds(total, unit or "us"), numbers.count(calls), kind)
    timeline = builder.finish("nvprof", has_clock=False)
    timeline.warnings += skipped_rows_warning(skipped)
    return timeline
