"""Explains a device's idle time: waiting for input, for a stuck host, after a synchronisation, or for launches."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ampdoctor.record.profile import Cause, Pace, Place, Wait
from ampdoctor.traces import pacing
from ampdoctor.traces.context import INPUT_PREFIX, Context
from ampdoctor.traces.intervals import Intervals, exclusive_durations
from ampdoctor.traces.roles import sync_cause
from ampdoctor.traces.timeline import Floats, Ints, SpanKind, WorkKind
from ampdoctor.traces.window import Window, named

_LOADER = r"enumerate\(DataLoader\)|enumerate\(DataPipe\)|IteratorGetNext|ampdoctor::loader"
_BLOCKING = r"(cuda|hip|cu)((Stream|Device|Event|Ctx)Synchronize|Memcpy)|reading a value|waiting for the device"
COMPILING = r"_compile\.|entire_frame_compile|.*\(dynamo_timed\)|compile_inner|ampdoctor::compile"
_ALLOCATING = r"(cuda|hip)(Malloc|Free|HostAlloc)"
# The name that a report gives a wait's place, and its cause.
_CAUSES = {
    "DataLoader": Cause.LOADER,
    "DataLoader without workers": Cause.SERIAL_LOADER,
    "compiling": Cause.COMPILING,
    "allocating": Cause.ALLOCATING,
}
# Launching an operator takes tens of microseconds, and building a plan for it tens of milliseconds.
_STALL_US = 2000.0
_SLOW_HOST_OPERATOR_US = 300.0
_LINES_KEPT = 5
_STANDING_SHARE = 0.8  # a busy machine makes long gaps too, though fewer


@dataclass
class Waits:
    inputs: list[Wait] = field(default_factory=list)
    syncs: list[Wait] = field(default_factory=list)
    stalls: list[Wait] = field(default_factory=list)
    host_lines: list[Wait] = field(default_factory=list)
    stall_us_by_owner: dict[int, float] = field(default_factory=dict)
    launch_gaps: Intervals = field(default_factory=lambda: Intervals(np.zeros(0), np.zeros(0)))
    paces: list[Pace] = field(default_factory=list)
    sync_us: float = 0.0  # the part of `launch_gaps` that is put down to synchronisation
    communication_us: float = 0.0


class _Splitter:
    """Takes one cause after another out of the idle time, so that none is counted twice."""

    def __init__(self, context: Context, window: Window, idle: Intervals) -> None:
        self.context, self.window, self.idle = context, window, idle
        self.spans = context.timeline.spans

    def select(self, pattern: str) -> Ints:
        return np.flatnonzero(named(self.context.timeline, pattern) & self.window.spans)

    def take(self, indices: Ints, starts: Floats | None = None) -> Floats:
        starts = self.spans.start[indices] if starts is None else starts
        ends = self.spans.end[indices]
        amounts = self.idle.within(starts, ends)
        before, self.idle = self.idle.total, self.idle.without(Intervals(starts, ends))
        # Spans can nest, and their amounts then add up to more than was taken.
        return amounts * ((before - self.idle.total) / amounts.sum()) if amounts.sum() > 0 else amounts

    def waits(self, places: Iterable[Place], amounts: Floats) -> list[Wait]:
        totals: dict[Place, list[float]] = defaultdict(list)
        for place, amount in zip(places, amounts.tolist(), strict=True):
            totals[place].append(amount)
        steps = self.window.steps or 1
        found = [Wait(place, self.window.per_step_ms(sum(us)), len(us) / steps) for place, us in totals.items()]
        return sorted((wait for wait in found if wait.ms > 0), key=lambda wait: -wait.ms)

    def take_waits(self, indices: Ints, op: str | None = None, starts: Floats | None = None) -> list[Wait]:
        places = [self.context.place(index) for index in indices.tolist()]
        places = [Place(place.file, place.line, place.module, op or place.op) for place in places]
        return self.waits(places, self.take(indices, starts))


def explain_idle(context: Context, window: Window, idle: Intervals, heavy_owners: list[int]) -> Waits:
    splitter = _Splitter(context, window, idle)
    spans = splitter.spans
    # First, since the compiler traces with slow host operators that would pass for input.
    found = Waits(stalls=splitter.take_waits(splitter.select(COMPILING), "compiling"))
    found.inputs = _input_waits(splitter)
    found.communication_us = float(splitter.take(splitter.select("gloo:")).sum())
    if len(window.work):
        owners = np.array(heavy_owners, dtype=np.int64)
        stuck = owners[splitter.idle.within(spans.start[owners], spans.end[owners]) > _STALL_US]
        stuck = stuck[_launch_counts(splitter, stuck) * 100 < spans.end[stuck] - spans.start[stuck]]
        found.stall_us_by_owner = dict(zip(stuck.tolist(), splitter.take(stuck).tolist(), strict=True))
        found.stalls += splitter.take_waits(splitter.select(_ALLOCATING), "allocating")
        found.syncs, found.paces = _sync_waits(splitter, idle)
        if found.paces:
            profiled = found.paces[-1]
            found.sync_us = min(
                splitter.idle.total, 1000 * (window.steps or 1) * (profiled.step_ms - profiled.unsynced_ms)
            )
    for wait in (*found.inputs, *found.stalls):
        wait.cause = _CAUSES.get(wait.place.op or "", Cause.PREPARING)
    for wait in found.syncs:
        wait.cause = sync_cause(wait.place.op or "")
    found.launch_gaps = splitter.idle
    if context.lines:
        found.host_lines = _host_lines(splitter)
    return found


def _host_lines(splitter: _Splitter) -> list[Wait]:
    context, window = splitter.context, splitter.window
    edges = np.append(context.line_starts, window.end)
    places = [Place(file, line) for file, line in context.lines]
    waits = splitter.waits(places, splitter.idle.within(edges[:-1], edges[1:]))[:_LINES_KEPT]
    work = context.timeline.work
    began = splitter.spans.start[work.launch if len(work.launch) else named(context.timeline, "aten::")]
    launches = np.diff(np.searchsorted(np.sort(began), edges))
    launching = {place for place, count in zip(places, launches.tolist(), strict=True) if count}
    if not len(work):
        launching -= _lines_that_stand_still(splitter.idle, places, edges)
    for wait in waits if launches.any() else ():
        wait.cause = None if wait.place in launching else Cause.PYTHON
    return waits


def _lines_that_stand_still(idle: Intervals, places: list[Place], edges: Floats) -> set[Place]:
    """Most of their time between operators is in gaps that no dispatch takes, as in a call that logs a tensor."""
    is_long = idle.end - idle.start > _STALL_US
    long_us = Intervals(idle.start[is_long], idle.end[is_long]).within(edges[:-1], edges[1:])
    excess_us = long_us - _STANDING_SHARE * idle.within(edges[:-1], edges[1:])
    totals: dict[Place, float] = defaultdict(float)
    for place, each_us in zip(places, excess_us.tolist(), strict=True):
        totals[place] += each_us
    return {place for place, total_us in totals.items() if total_us > 0}


def loading(context: Context, window: Window) -> Intervals:
    """When the host was fetching input, in a DataLoader or in the user's own function."""
    splitter = _Splitter(context, window, Intervals(np.zeros(0), np.zeros(0)))
    loaders, (functions, starts) = splitter.select(_LOADER), _input_functions(splitter)
    spans = splitter.spans
    return Intervals(np.append(spans.start[loaders], starts), np.append(spans.end[loaders], spans.end[functions]))


def _input_functions(splitter: _Splitter) -> tuple[Ints, Floats]:
    """The probe marks the end of such a function with how long it ran."""
    marks = splitter.select(INPUT_PREFIX + r"\d{1,12}$")
    durations = [float(splitter.context.name(index).removeprefix(INPUT_PREFIX)) for index in marks.tolist()]
    return marks, splitter.spans.start[marks] - np.array(durations)


def _input_waits(splitter: _Splitter) -> list[Wait]:
    found = []
    for index in splitter.select(_LOADER).tolist():
        serial = "SingleProcess" in splitter.context.name(index)
        found += splitter.take_waits(np.array([index]), "DataLoader without workers" if serial else "DataLoader")
    functions, starts = _input_functions(splitter)
    found += splitter.take_waits(functions, "input function", starts)
    if len(splitter.window.work):
        found += splitter.take_waits(_host_preparation(splitter))
    amounts = np.array([wait.ms for wait in found]) * 1000 * (splitter.window.steps or 1)
    return splitter.waits((wait.place for wait in found), amounts)


def _host_preparation(splitter: _Splitter) -> Ints:
    """Slow operators outside the model that compute on the CPU or upload to the device."""
    context, spans, work = splitter.context, splitter.spans, splitter.context.timeline.work
    is_operator = named(context.timeline, "aten::") & splitter.window.spans
    outermost = is_operator & ~np.append(is_operator, False)[spans.parent]
    slow = np.flatnonzero(outermost & (spans.end - spans.start > _SLOW_HOST_OPERATOR_US))
    is_upload = np.array(["HtoD" in name for name in context.timeline.names])[work.name]
    calls = _Calls(splitter, spans.kind == SpanKind.RUNTIME)
    uploads = _Calls(splitter, np.isin(np.arange(len(spans)), work.launch[is_upload & (work.kind == WorkKind.COPY)]))
    keep = [
        index
        for index in slow.tolist()
        if context.module[index] < 0
        and context.node[index] < 0
        and not context.in_optimizer[index]
        and (not calls.inside(index) or uploads.inside(index))
    ]
    return np.array(keep, dtype=np.int64)


class _Calls:
    """Counts chosen spans beneath another. A span's descendants follow it directly."""

    def __init__(self, splitter: _Splitter, chosen: NDArray[np.bool_]) -> None:
        self._spans = splitter.spans
        self._before = np.concatenate(([0], np.cumsum(chosen)))

    def inside(self, index: int) -> int:
        spans = self._spans
        thread_end = int(np.searchsorted(spans.thread, spans.thread[index], side="right"))
        stop = index + int(np.searchsorted(spans.start[index:thread_end], spans.end[index]))
        return int(self._before[stop] - self._before[index])


def _launch_counts(splitter: _Splitter, indices: Ints) -> Floats:
    launches = _Calls(splitter, np.isin(np.arange(len(splitter.spans)), splitter.context.timeline.work.launch))
    return np.array([launches.inside(index) for index in indices.tolist()], dtype=float)


def _sync_waits(splitter: _Splitter, idle_before: Intervals) -> tuple[list[Wait], list[Pace]]:
    """What each synchronising place costs at the host's usual pace, and the step at every pace."""
    context, spans, window = splitter.context, splitter.spans, splitter.window
    work = context.timeline.work
    chosen = window.work[work.launch[window.work] >= 0]
    if not len(chosen) or context.timeline.format == "xla":
        return [], []
    launched = spans.start[work.launch[chosen]]
    calls = _blocking_calls(splitter)
    # The host's own clock stands still while it is blocked, and in the waits that have other causes.
    explained = idle_before.without(splitter.idle)
    stopped = Intervals(np.append(spans.start[calls], explained.start), np.append(spans.end[calls], explained.end))
    if _is_recorders(splitter, calls, float(launched.max())):
        calls = calls[["DeviceSynchronize" not in context.name(index) for index in calls.tolist()]]
    begin = float(window.step_starts[0]) if window.steps else float(launched.min())
    finish = max(float(launched.max()), window.host_end if window.steps else begin)

    def on_host_clock(times: Floats) -> Floats:
        return np.maximum(times - begin - stopped.within(np.full(len(times), begin), times), 0.0)

    durations = exclusive_durations(work.start[chosen], work.end[chosen])
    length = float(on_host_clock(np.array([finish]))[0])
    replay = (on_host_clock(launched), durations, np.minimum(on_host_clock(spans.start[calls]), length), length)
    curve = [
        Pace(pace.host_share, window.per_step_ms(pace.step_ms), window.per_step_ms(pace.unsynced_ms))
        for pace in pacing.paces(*replay)
    ]
    if not len(calls):
        return [], curve
    lasts, busy = pacing.stretches(*replay, pacing.USUAL_HOST_SHARE)
    places = [context.place(context.owner[i] if context.owner[i] >= 0 else i) for i in calls.tolist()]
    scaler_checks = spans.end[splitter.select("aten::_amp_foreach_non_finite_check")]
    for position in np.searchsorted(spans.end[calls], scaler_checks).tolist():
        if position < len(places) and places[position].op == "aten::_local_scalar_dense":
            places[position] = Place(places[position].file, places[position].line, None, "GradScaler.step")
    return splitter.waits(places, np.maximum(lasts - busy, 0.0)), curve


def _blocking_calls(splitter: _Splitter) -> Ints:
    context, spans = splitter.context, splitter.spans
    calls = splitter.select(_BLOCKING)
    calls = calls[np.argsort(spans.start[calls])]
    names = [context.name(index) for index in calls.tolist()]
    # A copy blocks only when it is long; a short one is just a launch.
    keep = np.array(["Memcpy" not in name for name in names], dtype=bool) | (
        spans.end[calls] - spans.start[calls] > 100
    )
    return np.asarray(calls[keep])


def _is_recorders(splitter: _Splitter, calls: Ints, last_launch: float) -> bool:
    """Whether the last call is the one with which a recording ends, and no part of the loop."""
    explicit = [index for index in calls.tolist() if "DeviceSynchronize" in splitter.context.name(index)]
    return bool(explicit) and splitter.spans.start[explicit[0]] > last_launch
