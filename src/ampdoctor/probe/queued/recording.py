"""A profile in ampdoctor's own dialect of the Chrome trace: what the host did, and each piece of the device's work."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote

from ..core.clocks import now
from ..wire import Site

LOADER, COMPILING = "ampdoctor::loader", "ampdoctor::compile"
READ, WAIT = "reading a value", "waiting for the device"


@dataclass(frozen=True)
class Operator:
    """A product has the shapes [batch, m, k] and [batch, k, n]. With no `kind`, its name tells."""

    name: str
    kind: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    dtype: str | None = None
    site: Site | None = None
    module: str | None = None
    backward: bool = False


class Recording:
    """Times are in seconds, on the probe's clock."""

    def __init__(self, framework: str) -> None:
        self._framework, self._began = framework, now()
        self.compiling: list[tuple[float, float]] = []
        self._events: list[dict[str, Any]] = []
        self._operators: dict[Operator, int] = {}

    def host(self, name: str, start: float | None = None, end: float | None = None) -> None:
        end = now() if end is None else end
        self._add("host", name, end if start is None else start, end, {})
        if name == COMPILING and start is not None:
            self.compiling.append((start, end))

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = now()
        try:
            yield
        finally:
            self.host(name, start)

    def line(self, site: Site | None) -> None:
        if site is not None:
            self.host(f"ampdoctor::line {quote(site[0], safe='/', errors='replace')}:{site[1]}")

    def work(self, kernel: str, operator: Operator, start: float, end: float, queued_at: float) -> None:
        number = self._operators.setdefault(operator, len(self._operators))
        self._add("device", kernel, start, end, {"correlation": number, "queued": self._us(min(queued_at, start))})

    def save(self, folder: str, device: str) -> str:
        handle, path = tempfile.mkstemp(".json", "trace.", folder)
        about = {"framework": self._framework, "device": device, "operators": list(map(asdict, self._operators))}
        with os.fdopen(handle, "w") as file:
            json.dump({"ampdoctor": about, "traceEvents": self._events}, file)
        return path

    def _add(self, side: str, name: str, start: float, end: float, args: dict[str, Any]) -> None:
        times = {"ts": self._us(start), "dur": round(1e6 * (end - start), 3)}
        self._events.append({"ph": "X", "cat": "ampdoctor", "name": name, "pid": 0, "tid": side, **times, "args": args})

    def _us(self, time: float) -> float:
        return round(1e6 * (time - self._began), 3)
