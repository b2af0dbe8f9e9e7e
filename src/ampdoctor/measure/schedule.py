"""Warm-up, interleaving and the stopping rule. Nothing here touches a process or a real clock."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ampdoctor.measure import stats
from ampdoctor.measure.timings import Tally
from ampdoctor.record.results import Block

BLOCK_S = 0.2
# A machine's speed wanders so slowly that a pair of short blocks differs no more than a pair of long ones does.
BRIEF_BLOCK_S = 0.015
SLOW_STEP_S = 0.3
FEWEST_ROUNDS = 3
# Where batches vary, every setting is profiled on those of one round, and has its memory followed on those of another.
PROFILED_ROUND, MEMORY_ROUND = 1_000_000, 1_000_001
_USUAL_ROUNDS = 5
_MOST_ROUNDS = 400
_CLOSE_RATIO = 1.5
# A few pairs can agree by chance, which matters where the difference is small.
_FEWEST_CLOSE_ROUNDS = 12
_HOPELESS_RATIO, _HOPELESS_STEP_S = 5.0, 1.0
_VAGUE_RATIO = 1.2
_SLOW_ROUND_S = 2.5
_WARM_UP_BLOCK_S = 0.03
_LONGEST_WARM_UP_S = 3.0


def block_steps(step_s: float, block_s: float = BLOCK_S) -> int:
    """Two steps at least, so that the synchronisation at the edges weighs little, unless steps are slow."""
    return max(1 if step_s > SLOW_STEP_S else 2, round(block_s / step_s))


def warm_up(time_block: Callable[[int], Block], fewest_steps: int, most_steps: int) -> tuple[float, float]:
    """Runs until steps stop getting faster and the loss scale settles. Gives the steady step and the excess, in s."""
    blocks = [time_block(1)]
    while (done := sum(block.steps for block in blocks)) < most_steps:
        step_s = blocks[-1].step_ms / 1000
        # Time that went into compiling or autotuning does not count against the limit.
        patient = done * step_s < _LONGEST_WARM_UP_S and len(blocks) < 30
        falling = len(blocks) > 1 and blocks[-1].step_ms < 0.85 * blocks[-2].step_ms
        early = len(blocks) == 1 and step_s < SLOW_STEP_S
        if done >= fewest_steps and not (patient and (early or falling or blocks[-1].skipped)):
            break
        blocks.append(time_block(max(1, min(most_steps - done, round(_WARM_UP_BLOCK_S / step_s)))))
    steady_s = blocks[-1].step_ms / 1000
    return steady_s, max(0.0, sum(block.steps * (block.step_ms / 1000 - steady_s) for block in blocks))


@dataclass
class Rounds:
    """Each round times every setting once, in a random order, until each comparison with `reference` is settled."""

    reference: Tally
    time_block: Callable[[Tally, int, bool], None]  # adds a block to a tally, given the round and whether it is brief
    clock: Callable[[], float]
    deadline: float
    minor: Collection[Tally] = ()  # these stop after a few rounds, settled or not, and make do with one
    has_room: Callable[[list[Tally]], bool] = lambda _: True
    grace: float = 0.0  # seconds past the deadline, for a main comparison that says next to nothing yet
    widest: float = stats.WIDEST_REACH

    def run(self, tallies: list[Tally], first_round: int = 0) -> str:
        """Gives the reason for stopping."""
        shuffler = random.Random(first_round)
        for number in range(first_round, first_round + _MOST_ROUNDS):
            active = [tally for tally in tallies if tally.error is None]
            hopeful = [tally for tally in active if not self._is_hopeless(tally)]
            round_s = sum((tally.step_s or 0) * (1 + block_steps(tally.step_s or 1)) for tally in hopeful)
            usual = FEWEST_ROUNDS if round_s > _SLOW_ROUND_S else _USUAL_ROUNDS
            minor_rounds = 1 if round_s > _SLOW_ROUND_S else FEWEST_ROUNDS
            wanted = [
                tally
                for tally in active
                if len(tally.blocks) < (minor_rounds if tally in self.minor else usual) or self._is_open(tally)
            ]
            wanted = [tally for tally in wanted if not (tally.blocks and self._is_hopeless(tally))]
            if not wanted:
                return "every comparison was settled"
            if self.clock() > self.deadline:
                wanted = [
                    tally
                    for tally in wanted
                    if len(tally.blocks) < self.fewest_blocks(tally) or self._gets_grace(tally)
                ]
                if not wanted:
                    return "the budget ran out"
            if self.reference in active and self.reference not in wanted:
                wanted.append(self.reference)
            if not self.has_room(wanted):
                return "no further round fitted into one start of the script"
            brief = any(map(self._is_close, wanted))
            shuffler.shuffle(wanted)
            for tally in wanted:
                self.time_block(tally, number, brief)
        return f"{_MOST_ROUNDS} rounds did not settle every comparison"

    def fewest_blocks(self, tally: Tally) -> int:
        return 1 if tally in self.minor else FEWEST_ROUNDS

    def _is_hopeless(self, tally: Tally) -> bool:
        """An emulated dtype can be 20 times slower, and would use up the budget of the variants that matter."""
        slowest_s = max((block.step_ms / 1000 for block in self.reference.blocks), default=math.inf)
        return tally in self.minor and (tally.step_s or 0) > max(_HOPELESS_STEP_S, _HOPELESS_RATIO * slowest_s)

    def _gets_grace(self, tally: Tally) -> bool:
        if self.clock() > self.deadline + self.grace or not self._is_open(tally):
            return False
        comparison = stats.compare(self.reference.blocks, tally.blocks)
        low, high = comparison.interval or (0.0, math.inf)
        return comparison.verdict == "undecided" and high > _VAGUE_RATIO * low

    def _is_close(self, tally: Tally) -> bool:
        """Whether the first rounds could not tell it from the reference beside it, so that many pairs are needed."""
        if (
            tally is self.reference
            or tally in self.minor
            or min(len(tally.blocks), len(self.reference.blocks)) < FEWEST_ROUNDS
        ):
            return False
        first = stats.compare(self.reference.blocks[:FEWEST_ROUNDS], tally.blocks[:FEWEST_ROUNDS])
        return (
            self._is_paired(tally) and first.verdict == "undecided" and 1 / _CLOSE_RATIO < first.speedup < _CLOSE_RATIO
        )

    def _is_paired(self, tally: Tally) -> bool:
        return self.reference.blocks[-1].launch == tally.blocks[-1].launch

    def _is_open(self, tally: Tally) -> bool:
        if tally is self.reference or tally in self.minor or len(self.reference.blocks) < 2:
            return False
        comparison = stats.compare(self.reference.blocks, tally.blocks)
        if comparison.verdict != "same" and len(tally.blocks) < _FEWEST_CLOSE_ROUNDS and self._is_close(tally):
            return True
        # More blocks cannot narrow a comparison between two processes by much.
        return not stats.is_settled(comparison, self.widest) and (
            self._is_paired(tally) or len(tally.blocks) < 2 * _USUAL_ROUNDS
        )
