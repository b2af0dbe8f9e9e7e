"""The one-time cost of each new input shape, spread over the job's steps.

Timed as they come, new shapes would make a step look slow in the first seconds and fast a minute later.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from msgspec.structs import replace

from ampdoctor.changes import specs_of
from ampdoctor.probe.wire import ShapeCounts
from ampdoctor.record.results import Block
from ampdoctor.record.script import NewShapes
from ampdoctor.record.setting import Setting

# The usual batch and the last one, in two sizes each. The probe leaves a first meeting with one of so few out.
_FEW_SHAPES = 4
_USUAL_JOB_STEPS = 1000
# Until so many shapes have come again, the estimate of their number is only a lower bound.
_FEWEST_REPEATS = 3
# After so many shapes, a cost under this share of a step is no longer worth timing each block twice.
_ENOUGH_SHAPES, _SLIGHT_SHARE = 8, 0.1


@dataclass
class _Cost:
    excess_ms: float = 0.0
    shapes: int = 0
    by_round: dict[int, float] = field(default_factory=dict)  # what each of its new shapes took, in ms

    @property
    def each_ms(self) -> float:
        return max(0.0, self.excess_ms / self.shapes) if self.shapes else 0.0


class ShapeCosts:
    def __init__(self, job_steps: int | None) -> None:
        self._steps = job_steps or _USUAL_JOB_STEPS
        self.counts = ShapeCounts()
        self._costs: dict[str, _Cost] = defaultdict(_Cost)  # by the key of a setting
        self._is_fixed = False

    @property
    def vary(self) -> bool:
        return self.counts.distinct > _FEW_SHAPES

    def count(self, counts: ShapeCounts) -> None:
        if counts.steps > self.counts.steps and not self._is_fixed:
            self.counts = counts

    def fix(self) -> None:
        """Every later timing then assumes as many shapes as the verdict did."""
        self._is_fixed = self.vary

    def note(self, setting: Setting, first: Block, again: Block, shapes: int, round_: int) -> None:
        """The same batches, before and after the setting had met their shapes."""
        cost = self._costs[setting.key]
        excess_ms = first.steps * (first.step_ms - again.step_ms)
        cost.excess_ms, cost.shapes = cost.excess_ms + excess_ms, cost.shapes + shapes
        cost.by_round[round_] = excess_ms / shapes

    def is_slight(self, setting: Setting, step_ms: float) -> bool:
        cost = self._costs[setting.key]
        return cost.shapes >= _ENOUGH_SHAPES and cost.each_ms < _SLIGHT_SHARE * step_ms

    def of(self, setting: Setting) -> NewShapes:
        each_ms, specs = self._costs[setting.key].each_ms, specs_of(setting)
        if not (setting.env or setting.edits or any(spec.makes_own_plans for spec in specs)):
            # It may have found the plans ready that its precision had paid for.
            each_ms = max(each_ms, self._costs[Setting(setting.precision).key].each_ms)
        if any(spec.fixes_shapes for spec in specs):
            return NewShapes(each_ms, _FEW_SHAPES, self._steps)
        counts = self.counts
        is_open = counts.distinct - counts.once < _FEWEST_REPEATS and counts.steps < self._steps
        return NewShapes(each_ms, round(expected_shapes(counts, self._steps)), self._steps, is_open)

    def spread_over(self, blocks: tuple[Block, ...], setting: Setting) -> tuple[Block, ...]:
        """Where that share is most of a step, it varies as the cost did, or an interval would leave that out."""
        share_ms, costs = self.of(setting).step_ms, self._costs[setting.key].by_round
        own = {each.round: costs[each.round] for each in blocks if each.steady_ms and each.round in costs}
        is_main = own and min(own.values()) > 0 and all(share_ms > (each.steady_ms or 0) for each in blocks)
        factors = {round_: cost / fmean(own.values()) for round_, cost in own.items()} if is_main else {}
        return tuple(
            replace(each, step_ms=each.steady_ms + share_ms * factors.get(each.round, 1.0)) if each.steady_ms else each
            for each in blocks
        )


def expected_shapes(counts: ShapeCounts, steps: int) -> float:
    """The distinct shapes in so many steps, by Chao's estimate of the unseen ones from those seen once and twice."""
    if steps <= counts.steps:
        return counts.distinct * steps / counts.steps
    unseen = counts.once * (counts.once - 1) / (2 * (counts.twice + 1))
    if not unseen:
        return counts.distinct
    chance = counts.once / (counts.steps * unseen + counts.once)
    return counts.distinct + unseen * (1 - (1 - chance) ** (steps - counts.steps))
