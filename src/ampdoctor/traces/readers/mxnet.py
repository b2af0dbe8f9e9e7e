"""MXNet profiles: the JSON trace, and the aggregate dump as text or JSON. They name operators and nothing else."""

import re
from collections.abc import Iterable

import msgspec

from ampdoctor.record.profile import Device
from ampdoctor.traces.chrome import Event
from ampdoctor.traces.tables import Numbers, split_cells, unquoted_lines
from ampdoctor.traces.timeline import SpanKind, Timeline, TimelineBuilder


class _Total(msgspec.Struct, rename="pascal"):
    count: int
    total: float


class _Sections(msgspec.Struct):
    operator: dict[str, _Total]


class _Dump(msgspec.Struct, rename="pascal"):
    time: _Sections


def recognises(events: list[Event]) -> bool:
    return any(event.ph == "B" and event.cat in ("operator", "MXNET_C_API") for event in events)


def read_events(events: Iterable[Event]) -> Timeline:
    builder = TimelineBuilder()
    begun: dict[object, list[float]] = {}
    processes: dict[object, str] = {}
    used = set()
    for event in events:
        if event.name == "process_name" and event.args:
            processes[event.pid] = str(event.args.name)
        # Every operator is written again as b/e, which is left out.
        if event.cat != "operator":
            continue
        key = (event.pid, event.tid, event.name)
        if event.ph == "B":
            begun.setdefault(key, []).append(event.ts)
        elif event.ph == "E" and begun.get(key):
            start = begun[key].pop()
            builder.add_span(event.name, SpanKind.OPERATOR, key[:2], start, event.ts - start)
            used.add(event.pid)
    on_gpu = any(processes.get(pid, "").startswith("gpu") for pid in used)
    return builder.finish("mxnet", Device("cuda" if on_gpu else "cpu"), has_clock=False)


def read_aggregate(text: str) -> Timeline | None:
    totals = _json_totals(text) if text.lstrip().startswith("{") else _text_totals(text)
    if not totals:
        return None
    builder = TimelineBuilder()
    for name, total in totals.items():
        builder.add_operator_total(name, total.total * 1000, total.count)
    return builder.finish("mxnet", Device("cuda") if "Memory: gpu/" in text else None, has_clock=False)


def _json_totals(text: str) -> dict[str, _Total]:
    try:
        return msgspec.json.decode(text, type=_Dump).time.operator
    except (ValueError, RecursionError):
        return {}


def _text_totals(text: str) -> dict[str, _Total]:
    lines = [line.strip() for line in unquoted_lines(text) if line.strip(" \t,;")]
    start = next((index for index, line in enumerate(lines) if line.strip(',;"\t') == "operator"), None)
    if start is None or not any("Total Count" in line for line in lines[start : start + 3]):
        return {}
    rows = []
    for line in lines[start + 1 :]:
        cells = split_cells(line) if re.search(r"[\t;]", line) else line.rsplit(None, 5)
        if len(cells) == 6 and all(Numbers.looks_like_one(cell) for cell in cells[1:]):
            rows.append(cells)
        elif rows and line.startswith("="):
            break
    numbers = Numbers([row[2] for row in rows], always_has_decimals=True)
    return {row[0]: _Total(numbers.count(row[1]), numbers.value(row[2])) for row in rows}
