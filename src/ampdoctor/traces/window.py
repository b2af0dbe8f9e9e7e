"""Chooses the part of a timeline to explain: its whole steps, on its busiest device."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ampdoctor.traces.timeline import Floats, Ints, SpanKind, Timeline


@dataclass
class Window:
    start: float
    end: float
    step_starts: Floats  # empty when the file has no steps
    work: Ints  # indices into the timeline's work
    spans: NDArray[np.bool_]
    host_end: float = 0.0  # of the last step

    @property
    def steps(self) -> int | None:
        return len(self.step_starts) or None

    def per_step_ms(self, microseconds: float) -> float:
        return microseconds / 1000 / (self.steps or 1)


def named(timeline: Timeline, pattern: str) -> NDArray[np.bool_]:
    """Which spans have a name that starts with `pattern`."""
    match = re.compile(pattern).match
    by_name = np.array([match(name) is not None for name in timeline.names], dtype=bool)
    return by_name[timeline.spans.name]


def window_of(timeline: Timeline) -> Window:
    spans, work = timeline.spans, timeline.work
    on_device = np.ones(len(work), dtype=bool)
    in_process = np.ones(len(spans), dtype=bool)
    if len(work):
        on_device = work.device == np.bincount(work.device, work.duration).argmax()
        if not on_device.all() and len(spans):
            # Threads that only drive other devices belong to other ranks.
            linked = work.launch >= 0
            ours, theirs = (spans.thread[work.launch[linked & side]] for side in (on_device, ~on_device))
            in_process = ~np.isin(spans.thread, np.setdiff1d(theirs, ours))
    launched = np.where(work.launch >= 0, np.append(spans.start, 0.0)[work.launch], work.start)

    step_starts, last_end = _steps(timeline, in_process, launched[on_device])
    if not len(step_starts):
        timed = in_process & (spans.kind != SpanKind.PYTHON)
        starts, ends = (
            (work.start[on_device], work.end[on_device]) if len(work) else (spans.start[timed], spans.end[timed])
        )
        start, end = (float(starts.min()), float(ends.max())) if len(starts) else (0.0, 0.0)
        return Window(start, end, step_starts, np.flatnonzero(on_device), in_process)

    first = float(step_starts[0])
    inside = on_device & (launched >= first) & (launched <= last_end)
    if inside.any() and (linked_inside := inside & (work.launch >= 0)).any():
        # Kernels with no launch that run before the first linked one were queued before the recording.
        inside &= (work.launch >= 0) | (work.start >= work.start[linked_inside].min())
    earlier = on_device & ~inside & (work.start <= (work.start[inside].min() if inside.any() else first))
    start = float(work.end[earlier].max(initial=first))
    end = float(work.end[inside].max(initial=last_end))
    in_steps = in_process & (spans.start >= first) & (spans.start <= last_end)
    return Window(min(start, end), end, step_starts, np.flatnonzero(inside), in_steps, last_end)


def _steps(timeline: Timeline, in_process: NDArray[np.bool_], launches: Floats) -> tuple[Floats, float]:
    """The start of each step, and the end of the last."""
    spans = timeline.spans
    marked = np.flatnonzero(named(timeline, "ProfilerStep#") & in_process)
    if len(marked):
        marked = marked[spans.thread[marked] == spans.thread[marked[0]]]
        activity = launches if len(launches) else spans.start[named(timeline, "aten::")]
        counts = np.diff(
            np.searchsorted(np.sort(activity), np.stack((spans.start[marked], spans.end[marked]))), axis=0
        )[0]
        # A profiler that is stopped just after step() leaves a last step with next to nothing in it.
        whole = np.flatnonzero(counts >= 0.1 * counts.max())
        marked = marked[whole[0] : whole[-1] + 1]
        return spans.start[marked], float(spans.end[marked[-1]])
    updates = np.flatnonzero(named(timeline, r"Optimizer\.step#") & in_process)
    if len(updates) >= 3 and len(set(spans.name[updates].tolist())) == 1:
        ends = np.sort(spans.end[updates])
        return ends[:-1], float(ends[-1])
    return np.zeros(0), 0.0
