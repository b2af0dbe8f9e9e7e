"""Sets of time intervals, as sorted arrays that do not overlap."""

import numpy as np

from ampdoctor.traces.timeline import Floats


class Intervals:
    def __init__(self, start: Floats, end: Floats) -> None:
        keep = end > start
        order = np.argsort(start[keep], kind="stable")
        start, reach = start[keep][order], np.maximum.accumulate(end[keep][order])
        opens = np.concatenate(([True], start[1:] > reach[:-1]))[: len(start)]
        self.start: Floats = start[opens]
        self.end: Floats = reach[np.roll(opens, -1)]
        self._before = np.concatenate(([0.0], np.cumsum(self.end - self.start)))

    @property
    def total(self) -> float:
        return float(self._before[-1])

    def gaps(self, start: float, end: float) -> "Intervals":
        """The parts of one interval that this set leaves free."""
        starts = np.clip(np.concatenate(([start], self.end)), start, end)
        return Intervals(starts, np.clip(np.concatenate((self.start, [end])), start, end))

    def without(self, other: "Intervals") -> "Intervals":
        if not (len(self.start) and len(other.start)):
            return self
        first, last = float(self.start[0]), float(self.end[-1])
        free = self.gaps(first, last)
        taken = Intervals(np.concatenate((free.start, other.start)), np.concatenate((free.end, other.end)))
        return taken.gaps(first, last)

    def within(self, start: Floats, end: Floats) -> Floats:
        """How much of this set lies in each of the given intervals."""
        return np.maximum(self._until(end) - self._until(start), 0.0)

    def _until(self, times: Floats) -> Floats:
        if not len(self.start):
            return np.zeros(len(times))
        count = np.searchsorted(self.start, times, side="right")
        overshoot = np.where(count > 0, np.maximum(self.end[count - 1] - times, 0.0), 0.0)
        return np.asarray(self._before[count] - overshoot)


def exclusive_durations(start: Floats, end: Floats) -> Floats:
    """Each interval's share of their union, so that overlapping streams are counted once. `start` is sorted."""
    if not len(start):
        return start
    covered = np.concatenate((start[:1], np.maximum.accumulate(end)[:-1]))
    return np.asarray(np.maximum(end - np.maximum(start, covered), 0.0))
