"""The one form that every reader yields. Times are in microseconds."""

import struct
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ampdoctor.record.profile import Device, Place
from ampdoctor.traces.signature import RawSignature

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Key = TypeVar("Key", bound=Hashable)


class SpanKind(IntEnum):
    OPERATOR = 0
    ANNOTATION = 1
    PYTHON = 2
    RUNTIME = 3


class WorkKind(IntEnum):
    KERNEL = 0
    COPY = 1
    FILL = 2


class Interned(dict[Key, int], Generic[Key]):
    """Numbers each distinct key in order of first use."""

    def __missing__(self, key: Key) -> int:
        self[key] = number = len(self)
        return number


@dataclass
class Spans:
    """What the host did, sorted by thread and start, so that a parent comes before its children."""

    name: Ints
    kind: Ints
    thread: Ints
    signature: Ints
    sequence: Ints
    start: Floats
    end: Floats
    parent: Ints

    def __len__(self) -> int:
        return len(self.name)


@dataclass
class Work:
    """What the device did, sorted by start."""

    name: Ints
    kind: Ints
    device: Ints
    launch: Ints  # index of the span that launched it, or -1
    calls: Ints  # more than 1 in summaries
    start: Floats
    duration: Floats

    def __len__(self) -> int:
        return len(self.name)

    @property
    def end(self) -> Floats:
        return self.start + self.duration


class Known(NamedTuple):
    """What a recording says outright of an operator, and others leave to be worked out from the spans around it."""

    place: Place
    kind: str | None
    backward: bool


@dataclass
class Timeline:
    format: str
    names: list[str]
    signatures: list[RawSignature]
    spans: Spans
    work: Work
    device: Device | None = None
    rank: int | None = None
    has_clock: bool = True
    warnings: list[str] = field(default_factory=list)
    span_calls: dict[int, int] = field(default_factory=dict)  # by name, for summaries of operators
    known: dict[int, Known] = field(default_factory=dict)  # by signature
    unlisted_us: float = 0.0  # in the rows that a summary leaves out
    framework: str | None = None  # where the probe recorded work that runs beside the host's

    @property
    def kernel_count(self) -> int:
        return int(self.work.calls[self.work.kind == WorkKind.KERNEL].sum())

    @property
    def kernel_time_us(self) -> float:
        return round(float(self.work.duration[self.work.kind == WorkKind.KERNEL].sum()), 3)


# Fractional epoch stamps lose up to 0.25 us in a double.
_NESTING_TOLERANCE_US = 0.3
# Times this large are the profiler's known garbage, and would swamp every sum.
_LONGEST_EVENT_US = 1e12
_LATEST_EVENT_US = 1e19
# A row is some integers, a start and a duration, of 8 bytes each.
_SPAN_INTS, _WORK_INTS = 6, 5
_pack_span, _pack_work = (struct.Struct(f"={ints}q2d").pack for ints in (_SPAN_INTS, _WORK_INTS))


class TimelineBuilder:
    """Collects events in any order. `link` is any integer that a launch shares with its kernels."""

    def __init__(self) -> None:
        self.names: Interned[str] = Interned()
        self.threads: Interned[Hashable] = Interned()
        self.devices: Interned[Hashable] = Interned()
        self.signatures: Interned[RawSignature] = Interned({RawSignature(): 0})
        self.span_calls: dict[int, int] = {}
        self._spans, self._work = bytearray(), bytearray()
        self._cursor = 0.0

    def add_span(
        self,
        name: str,
        kind: SpanKind,
        thread: Hashable,
        start: float,
        duration: float,
        signature: int = 0,
        sequence: int = -1,
        link: int = -1,
    ) -> None:
        self._spans += _pack_span(
            self.names[name], kind, self.threads[thread], signature, sequence, link, start, duration
        )

    def add_work(
        self, name: str, kind: WorkKind, device: Hashable, start: float, duration: float, link: int = -1, calls: int = 1
    ) -> None:
        if 0 <= duration < _LONGEST_EVENT_US and abs(start) < _LATEST_EVENT_US:
            self._work += _pack_work(self.names[name], kind, self.devices[device], link, calls, start, duration)

    def add_kernel_total(self, name: str, duration: float, calls: int, kind: WorkKind = WorkKind.KERNEL) -> None:
        """A row of a summary. Rows are laid end to end."""
        self.add_work(name, kind, 0, self._cursor, duration, calls=calls)
        self._cursor += duration

    def add_operator_total(self, name: str, duration: float, calls: int, signature: int = 0) -> None:
        self.add_span(name, SpanKind.OPERATOR, 0, self._cursor, duration, signature)
        self.span_calls[self.names[name]] = self.span_calls.get(self.names[name], 0) + calls
        self._cursor += duration + 1

    def finish(self, format: str, device: Device | None = None, has_clock: bool = True) -> Timeline:
        ints, times = _columns(self._spans, _SPAN_INTS)
        order = np.lexsort((ints[:, 1] == SpanKind.RUNTIME, -times[:, 1], times[:, 0], ints[:, 2]))
        is_sound = (times[:, 1] >= 0) & (times[:, 1] < _LONGEST_EVENT_US) & (np.abs(times[:, 0]) < _LATEST_EVENT_US)
        order = order[is_sound[order]]
        name, kind, thread, signature, sequence, link = (ints[order, column] for column in range(_SPAN_INTS))
        start = times[order, 0]
        end = start + times[order, 1]
        spans = Spans(name, kind, thread, signature, sequence, start, end, _parents(thread, start, end))

        ints, times = _columns(self._work, _WORK_INTS)
        order = np.argsort(times[:, 0], kind="stable")
        name, kind, on_device, wanted, calls = (ints[order, column] for column in range(_WORK_INTS))
        work = Work(name, kind, on_device, _find(wanted, link), calls, times[order, 0], times[order, 1])
        return Timeline(
            format,
            list(self.names),
            list(self.signatures),
            spans,
            work,
            device,
            has_clock=has_clock,
            span_calls=self.span_calls,
        )


def _columns(rows: bytearray, ints: int) -> tuple[Ints, Floats]:
    table = np.frombuffer(rows, dtype=np.int64).reshape(-1, ints + 2)
    return table[:, :ints], table.view(np.float64)[:, ints:]


def _parents(thread: Ints, start: Floats, end: Floats) -> Ints:
    """Each span tries the one before it. Where that cannot hold it, nor can those that that one has passed over."""
    parents = np.arange(len(thread)) - 1
    parents[np.flatnonzero(np.diff(thread)) + 1] = -1
    searching = np.flatnonzero(parents >= 0)
    while len(searching):
        limit = end[parents[searching]]
        searching = searching[(limit <= start[searching]) | (limit + _NESTING_TOLERANCE_US < end[searching])]
        parents[searching] = parents[parents[searching]]
        searching = searching[parents[searching] >= 0]
    return parents


def _find(wanted: Ints, links: Ints) -> Ints:
    """For each wanted link, the index of the span that has it, or -1."""
    linked = np.flatnonzero(links >= 0)
    if not len(linked):
        return np.full(len(wanted), -1, dtype=np.int64)
    linked = linked[np.argsort(links[linked], kind="stable")]
    found = linked[np.minimum(np.searchsorted(links[linked], wanted), len(linked) - 1)]
    return np.where(links[found] == wanted, found, -1)
