"""Changes that gained too little alone, and which of them may gain together.

Where the host and the GPU take about as long, a remedy for either gains only with one for the other.
"""

from itertools import product

from ampdoctor.changes import changes_results
from ampdoctor.measure.timings import Timing
from ampdoctor.record.setting import Change
from ampdoctor.tuning import moves

_SLIGHT_GAIN = 1.01
# While the host sets the pace, a remedy for the GPU may cost this much. Two processes can differ by as much.
_HIDING_LOSS = 1.15
_MOST_PARTNERS = 2


class Misses:
    def __init__(self) -> None:
        self._speedups: dict[Timing, list[tuple[Change, float]]] = {}  # by the setting on which they were tried

    def note(self, base: Timing, move: Change, speedup: float) -> None:
        if move.remedies:
            self._speedups.setdefault(base, []).append((move, speedup))

    def carry_over(self, base: Timing, as_fast: Timing) -> None:
        self._speedups[as_fast] = list(self._speedups.get(base, ()))

    def slight_gains(self, base: Timing) -> list[Change]:
        return moves.joined(list(filter(moves.is_light, self._on(base, _SLIGHT_GAIN))), base.setting)

    def quick_pairs(self, base: Timing, by_promise: list[Change]) -> list[Change]:
        """A remedy for the host with one for the GPU, where neither needs a restart or the compiler."""
        missed = self._harmless(base, 1 / _HIDING_LOSS)
        light = [move for move in by_promise if move in missed and moves.is_light(move)]
        for_gpu = [move for move in light if not moves.frees_the_host(move)][:_MOST_PARTNERS]
        pairs = product(filter(moves.frees_the_host, light), for_gpu)
        return [move for pair in pairs for move in moves.joined(list(pair), base.setting)]

    def all_together(self, base: Timing) -> list[Change]:
        """One move, since it is slow to start. Where remedies clash, those for the host stay."""
        for_host = filter(moves.frees_the_host, self._harmless(base, 1 / _HIDING_LOSS))
        return moves.joined([*for_host, *self._harmless(base, 1 / _SLIGHT_GAIN)], base.setting)

    def _harmless(self, base: Timing, least_gain: float) -> list[Change]:
        return [move for move in self._on(base, least_gain) if not changes_results(move)]

    def _on(self, base: Timing, least_gain: float) -> list[Change]:
        """The nearest miss comes first."""
        nearest = sorted(self._speedups.get(base, ()), key=lambda each: -each[1])
        return [move for move, speedup in nearest if speedup > least_gain]
