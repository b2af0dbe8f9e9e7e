"""Warm-up, interleaving and the stopping rule. Nothing here touches a process or a real clock."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ampdoctor.measure import stats
from ampdoctor.measure.arms import Arm
from ampdoctor.record.results import Block

BLOCK_S = 0.2
# A machine's speed wanders so slowly that a pair of short blocks differs no more than a pair of long ones does.
BRIEF_BLOCK_S = 0.015
SLOW_STEP_S = 0.3
FEWEST_ROUNDS = 3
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
    """Each round times every arm once, in a random order, until each comparison with `reference` is settled."""

    reference: Arm
    time_block: Callable[[Arm, int, bool], None]  # adds a block to an arm, given the round and whether it is brief
    clock: Callable[[], float]
    deadline: float
    strict: bool = False  # past the deadline, minor arms make do with one block
    minor: Collection[Arm] = ()  # these stop after the usual rounds, settled or not
    has_room: Callable[[list[Arm]], bool] = lambda _: True
    grace: float = 0.0  # seconds past the deadline, for a main comparison that says next to nothing yet
    widest: float = stats.WIDEST_REACH

    def run(self, arms: list[Arm], first_round: int = 0) -> str:
        """Gives the reason for stopping."""
        shuffler = random.Random(first_round)
        for number in range(first_round, first_round + _MOST_ROUNDS):
            active = [arm for arm in arms if arm.error is None]
            hopeful = [arm for arm in active if not self._is_hopeless(arm)]
            round_s = sum((arm.step_s or 0) * (1 + block_steps(arm.step_s or 1)) for arm in hopeful)
            usual = FEWEST_ROUNDS if round_s > _SLOW_ROUND_S else _USUAL_ROUNDS
            wanted = [arm for arm in active if len(arm.blocks) < usual or self._is_open(arm)]
            wanted = [arm for arm in wanted if not (arm.blocks and self._is_hopeless(arm))]
            if not wanted:
                return "every comparison was settled"
            if self.clock() > self.deadline:
                wanted = [arm for arm in wanted if len(arm.blocks) < self.fewest_blocks(arm) or self._gets_grace(arm)]
                if not wanted:
                    return "the budget ran out"
            if self.reference in active and self.reference not in wanted:
                wanted.append(self.reference)
            if not self.has_room(wanted):
                return "the script ends after too few steps"
            brief = any(map(self._is_close, wanted))
            shuffler.shuffle(wanted)
            for arm in wanted:
                self.time_block(arm, number, brief)
        return f"{_MOST_ROUNDS} rounds did not settle every comparison"

    def fewest_blocks(self, arm: Arm) -> int:
        is_late = self.strict and arm in self.minor and self.clock() > self.deadline
        return 1 if is_late or self._is_hopeless(arm) else FEWEST_ROUNDS

    def _is_hopeless(self, arm: Arm) -> bool:
        """An emulated dtype can be 20 times slower, and would use up the budget of the variants that matter."""
        slowest_s = max((block.step_ms / 1000 for block in self.reference.blocks), default=math.inf)
        return arm in self.minor and (arm.step_s or 0) > max(_HOPELESS_STEP_S, _HOPELESS_RATIO * slowest_s)

    def _gets_grace(self, arm: Arm) -> bool:
        if self.clock() > self.deadline + self.grace or not self._is_open(arm):
            return False
        comparison = stats.compare(self.reference.blocks, arm.blocks)
        low, high = comparison.interval or (0.0, math.inf)
        return comparison.verdict == "undecided" and high > _VAGUE_RATIO * low

    def _is_close(self, arm: Arm) -> bool:
        """Whether the first rounds could not tell it from the reference beside it, so that many pairs are needed."""
        if (
            arm is self.reference
            or arm in self.minor
            or min(len(arm.blocks), len(self.reference.blocks)) < FEWEST_ROUNDS
        ):
            return False
        first = stats.compare(self.reference.blocks[:FEWEST_ROUNDS], arm.blocks[:FEWEST_ROUNDS])
        return self._is_paired(arm) and first.verdict == "undecided" and 1 / _CLOSE_RATIO < first.speedup < _CLOSE_RATIO

    def _is_paired(self, arm: Arm) -> bool:
        return self.reference.blocks[-1].launch == arm.blocks[-1].launch

    def _is_open(self, arm: Arm) -> bool:
        if arm is self.reference or arm in self.minor or len(self.reference.blocks) < 2:
            return False
        comparison = stats.compare(self.reference.blocks, arm.blocks)
        if comparison.verdict != "same" and len(arm.blocks) < _FEWEST_CLOSE_ROUNDS and self._is_close(arm):
            return True
        # More blocks cannot narrow a comparison between two processes by much.
        return not stats.is_settled(comparison, self.widest) and (
            self._is_paired(arm) or len(arm.blocks) < 2 * _USUAL_ROUNDS
        )
