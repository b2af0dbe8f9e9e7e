"""The text of `key_averages().table()`."""

import re

from ampdoctor.traces.signature import RawSignature
from ampdoctor.traces.tables import Numbers, separator_of, skipped_rows_warning, split_cells, unquoted_lines
from ampdoctor.traces.timeline import Timeline, TimelineBuilder, WorkKind

Row = dict[str, str]

_DEVICE_SELF = re.compile(r"self (?!cpu)\w+")
# Ranges repeat the device time of the kernels inside them.
_RANGE = re.compile(r"ProfilerStep|Optimizer\.|enumerate\(|DistributedDataParallel|nccl:|## |Activity Buffer")
_RUNTIME = re.compile(r"(cuda|cu|hip)[A-Z]")
_LOOKS_LIKE_KERNEL = re.compile(r"[<(:_]|\.\.\.|^Mem")


def read(text: str) -> Timeline | None:
    lines = unquoted_lines(text)
    start = next((i for i, line in enumerate(lines) if re.search(r"name.*self cpu", line[:2000], re.I)), None)
    if start is None:
        return None
    rows, skipped = _rows(lines[start], lines[start + 1 :])
    if not rows:
        return None
    numbers = Numbers((row[_self_cpu(row)] for row in rows), always_has_decimals=True)

    def time(row: Row, title: str) -> float:
        return numbers.microseconds(row[title]) if Numbers.looks_like_one(row.get(title, "")) else 0.0

    device = next((title for title in rows[0] if _DEVICE_SELF.fullmatch(title)), "")
    work = [row for row in rows if not _RANGE.match(row["name"]) and not _RUNTIME.match(row["name"])]
    # An operator and its kernels are both rows. Only a kernel has device time and no host time.
    kernels = [row for row in work if time(row, device) and not time(row, "cpu total")]
    kernels = [row for row in kernels if _is_kernel(row["name"], {other["name"] for other in work if other is not row})]
    builder = TimelineBuilder()
    for row in kernels:
        kind = {"Memcpy": WorkKind.COPY, "Memset": WorkKind.FILL}.get(row["name"][:6], WorkKind.KERNEL)
        builder.add_kernel_total(row["name"], time(row, device), numbers.count(_calls(row)), kind)
    on_device = any(time(row, device) for row in work)
    if not kernels:
        for row in work:
            signature = builder.signatures[RawSignature(row.get("input shapes", "").encode())]
            duration = time(row, device if on_device else _self_cpu(row))
            builder.add_operator_total(row["name"], duration, numbers.count(_calls(row)), signature)
    timeline = builder.finish("torch-table", has_clock=False)
    timeline.warnings += skipped_rows_warning(skipped)
    if not device and any(time(row, "cuda total") for row in rows):
        timeline.warnings.append("This table has no Self CUDA column, so only host times could be read.")
    footer = re.search(r"Self (?!CPU)\w+ time total:\s*(\S+)", text)
    if kernels and footer and Numbers.looks_like_one(footer[1]):
        listed = sum(time(row, device) for row in kernels) / max(numbers.microseconds(footer[1]), 1e-9)
        if listed < 0.95:
            timeline.warnings.append(
                f"The table's rows cover {listed:.0%} of the device time. Print it with row_limit=-1 to include all."
            )
    return timeline


def _rows(header: str, lines: list[str]) -> tuple[list[Row], int]:
    separator = separator_of(header)
    titles = [title.lower() for title in split_cells(header, separator)]
    rows, skipped = [], 0
    for line in lines:
        if re.search("time total|self cpu %", line, re.I):
            break
        cells = split_cells(line, separator) if separator else re.split(r"\s{2,}", line.strip())
        row = dict(zip(titles, cells, strict=False))
        if "name" in row and Numbers.looks_like_one(_calls(row)) and _self_cpu(row) in row:
            rows.append(row)
        elif "%" in line:
            skipped += 1
    return rows, skipped


def _self_cpu(row: Row) -> str:
    return "self cpu" if "self cpu" in row else "self cpu total"


def _calls(row: Row) -> str:
    return row.get("# of calls") or row.get("number of calls", "")


def _is_kernel(name: str, other_names: set[str]) -> bool:
    """A `record_function` range has a second row of the same name; kernels share a name only when it is cut."""
    return name.endswith("...") or (name not in other_names and bool(_LOOKS_LIKE_KERNEL.search(name)))
