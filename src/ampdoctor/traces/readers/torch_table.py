"""The text of `key_averages().table()`."""

import re

from ampdoctor.traces.signature import RawSignature
from ampdoctor.traces.tables import (
    Numbers,
    sections,
    separator_of,
    skipped_rows_warning,
    split_cells,
    unlisted_us,
    unquoted_lines,
)
from ampdoctor.traces.timeline import Timeline, TimelineBuilder, WorkKind

Row = dict[str, str]

_HEADER = re.compile(r"(?=.*\bname\b).*(self cpu|cpu total)", re.I)
_FOOTER = re.compile(r"(Self \w+) time total: *(\d[\d.,]{0,20}[num]?s)", re.I)
_CALLS = ("# of calls", "number of calls", "calls")
_DEVICE_SELF = re.compile(r"self (?!cpu)\w+")
_DEVICE_TOTAL = "cuda total"
# Ranges repeat the device time of the kernels inside them.
_RANGE = re.compile(r"ProfilerStep|Optimizer\.|enumerate\(|DistributedDataParallel|nccl:|## |Activity Buffer")
_OPERATOR = re.compile(r"[a-z_][a-z0-9_]*")
_RUNTIME = re.compile(r"(cuda|cu|hip)[A-Z]")
_LOOKS_LIKE_KERNEL = re.compile(r"[<(:_]|\.\.\.|^Mem")
# Before torch 1.7 a row's device time includes that of the operators which it calls. These only call others.
_CALLS_OTHERS = re.compile(
    r"(aten::)?(_?convolution(_nogroup)?|conv(_transpose)?\dd|_?(batch|layer|instance)_norm(_impl_index)?|linear|matmul"
    r"|einsum|to|type_as|contiguous|reshape|flatten|dropout|(log_)?softmax|max_pool\dd|adaptive_avg_pool\dd|nll_loss"
    r"|lstm|gru|item|(\w+::)*\w+Backward\d?|torch::autograd::\w+)"
)
_MAY_REPEAT = (
    "This table has no Self CUDA column. Operators that only call others were left out, but one that ampdoctor does "
    "not know may count twice."
)


def read(text: str) -> list[Timeline]:
    lines = unquoted_lines(text)
    starts = [index for index, line in enumerate(lines) if _HEADER.match(line[:2000])]
    tables = ((*_rows(header, body), body) for header, body in sections(lines, starts))
    return [_timeline(rows, skipped, body) for rows, skipped, body in tables if rows]


def is_mentioned(text: str) -> bool:
    return any(_HEADER.match(line[:2000]) or _FOOTER.search(line) for line in unquoted_lines(text))


def _timeline(rows: list[Row], skipped: int, lines: list[str]) -> Timeline:
    host = _host_title(rows[0])
    numbers = Numbers((row.get(host, "") for row in rows), always_has_decimals=True)

    def time(row: Row, title: str) -> float:
        return numbers.microseconds(row[title]) if Numbers.looks_like_one(row.get(title, "")) else 0.0

    device = next((title for title in rows[0] if _DEVICE_SELF.fullmatch(title)), _DEVICE_TOTAL)
    work = [row for row in rows if not _RANGE.match(row["name"]) and not _RUNTIME.match(row["name"])]
    title = device if any(time(row, device) for row in work) else host
    is_nested = title in (_DEVICE_TOTAL, "cpu total")
    # An operator and its kernels are both rows. Only a kernel has device time and no host time.
    kernels = [row for row in work if not is_nested and time(row, device)]
    kernels = [row for row in kernels if not (time(row, "cpu total") or time(row, host))]
    kernels = [row for row in kernels if _is_kernel(row["name"], {other["name"] for other in work if other is not row})]
    builder = TimelineBuilder()
    for row in kernels:
        kind = {"Memcpy": WorkKind.COPY, "Memset": WorkKind.FILL}.get(row["name"][:6], WorkKind.KERNEL)
        builder.add_kernel_total(row["name"], time(row, device), numbers.count(_calls(row) or "1"), kind)
    lacks_namespaces = not any("aten::" in row["name"] for row in rows)  # before torch 1.7
    for row in [] if kernels else work:
        if not (is_nested and _CALLS_OTHERS.fullmatch(row["name"])):
            signature = builder.signatures[RawSignature(row.get("input shapes", "").encode())]
            name = f"aten::{row['name']}" if lacks_namespaces and _OPERATOR.fullmatch(row["name"]) else row["name"]
            builder.add_operator_total(name, time(row, title), numbers.count(_calls(row) or "1"), signature)
    timeline = builder.finish("torch-table", has_clock=False)
    timeline.warnings += skipped_rows_warning(skipped) + [_MAY_REPEAT] * is_nested
    shares = [(time(row, title), time(row, f"{title} %")) for row in kernels or rows]
    if not (is_nested or f"{title} %" in rows[0]):
        # With the percentages cut out, the line below the table still gives the whole.
        totals = (found[2] for found in map(_FOOTER.search, lines) if found and title.startswith(found[1].lower()))
        if total_us := numbers.microseconds(next(totals, "0")):
            shares = [(row_us, 100 * row_us / total_us) for row_us, _ in shares]
    timeline.unlisted_us = unlisted_us(shares)
    return timeline


def _rows(header: str, lines: list[str]) -> tuple[list[Row], int]:
    separator = separator_of(header)
    titles = [title.lower() for title in split_cells(header, separator)]
    rows, skipped, has_calls = [], 0, any(title in _CALLS for title in titles)
    for line in lines:
        if re.search("time total", line, re.I):
            break
        cells = split_cells(line, separator) if separator else re.split(r"\s{2,}", line.strip())
        row = dict(zip(titles, cells, strict=False))
        is_whole = Numbers.looks_like_one(_calls(row)) if has_calls else len(cells) == len(titles)
        if "name" in row and is_whole and Numbers.looks_like_one(row.get(_host_title(row), "")):
            rows.append(row)
        elif "%" in line:
            skipped += 1
    return rows, skipped


def _host_title(row: Row) -> str:
    return next((title for title in ("self cpu", "self cpu total") if title in row), "cpu total")


def _calls(row: Row) -> str:
    return next((row[title] for title in _CALLS if title in row), "")


def _is_kernel(name: str, other_names: set[str]) -> bool:
    """A `record_function` range has a second row of the same name; kernels share a name only when it is cut."""
    return name.endswith("...") or (name not in other_names and bool(_LOOKS_LIKE_KERNEL.search(name)))
