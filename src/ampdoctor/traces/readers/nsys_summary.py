"""The kernel summary of `nsys stats`, as CSV, as text or copied from the GUI."""

import re
from collections.abc import Iterator

from ampdoctor.errors import BadInput
from ampdoctor.traces.tables import (
    Numbers,
    sections,
    separator_of,
    skipped_rows_warning,
    split_cells,
    unlisted_us,
    unquoted_lines,
)
from ampdoctor.traces.timeline import Timeline, TimelineBuilder

_HEADER = re.compile(r"total[ _]time", re.I)
_UNIT = re.compile(r"\((ns|us|ms|s)\)")
_RULE = re.compile(r"[-\s|:+]*-[-\s|:+]*")
_NEXT_SECTION = re.compile(r"\s*(\*\*|\[\d+/\d+\]|Processing|Generating|Generated|Using|SKIPPED|.*Statistics.*:\s*$)")


def read(text: str) -> list[Timeline]:
    lines = unquoted_lines(text)
    headers = [index for index, line in enumerate(lines) if _HEADER.search(line) and len(line) < 2000]
    found = []
    for header, body in sections(lines, headers):
        separator = separator_of(header)
        titles = [title.lower().replace("_", " ") for title in split_cells(header, separator)]
        # The API summary counts "Num Calls", and the NVTX summary names a "Range".
        name = next((titles.index(title) for title in ("name", "kernel name") if title in titles), None)
        total = next((index for index, title in enumerate(titles) if title.startswith("total time")), None)
        if name is not None and total is not None and "instances" in titles:
            found.append(_timeline(list(_rows(body, separator, titles, name)), titles, name, total))
    if not found and any(re.search(r"time ?\(%\)", lines[index], re.I) and "Min" in lines[index] for index in headers):
        raise BadInput(
            "This `nsys stats` output has no kernel summary. Make one with "
            "`nsys stats --report cuda_gpu_kern_sum REPORT.nsys-rep`."
        )
    return found


def _rows(lines: list[str], separator: str | None, titles: list[str], name: int) -> Iterator[list[str]]:
    for line in lines:
        if not line.strip(' \t,;"') or _RULE.fullmatch(line):
            continue
        if _NEXT_SECTION.match(line):
            return
        cells = split_cells(line, separator) if separator else re.split(r"\s{2,}", line.strip())
        if separator is None and "gridxyz" in titles and len(cells) > len(titles):
            cells = cells[:name] + cells[-1:]  # launch shapes are padded with spaces, like columns
        elif name == len(titles) - 1 and len(cells) > len(titles):
            cells = [*cells[:name], (separator or " ").join(cell for cell in cells[name:] if cell)]
        yield cells


def _timeline(rows: list[list[str]], titles: list[str], name: int, total: int) -> Timeline:
    calls = titles.index("instances")
    unit = _UNIT.search(titles[total])
    numeric = [row for row in rows if any(Numbers.looks_like_one(cell) for cell in row[:2])]
    whole = [
        row
        for row in numeric
        if len(row) > max(name, total, calls)
        and row[name]
        and Numbers.looks_like_one(row[total])
        and Numbers.looks_like_one(row[calls])
    ]
    numbers = Numbers(cell for row in whole for cell in row)
    builder = TimelineBuilder()
    share = next((index for index, title in enumerate(titles) if re.fullmatch(r"time ?(\(%\))?", title)), len(titles))
    shares = []
    for row in whole:
        if row[name].lower() != "total":
            duration = numbers.microseconds(row[total], unit[1] if unit else "ns")
            builder.add_kernel_total(row[name], duration, numbers.count(row[calls]))
            percent = next(filter(Numbers.looks_like_one, row[share : share + 1]), "0")
            shares.append((duration, numbers.value(percent)))
    timeline = builder.finish("nsys-stats", has_clock=False)
    timeline.unlisted_us = unlisted_us(shares)
    timeline.warnings += skipped_rows_warning(len(numeric) - len(whole))
    return timeline
