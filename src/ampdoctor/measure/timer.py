"""Times settings against one another, in as few launches as the script's length allows."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from ampdoctor.changes import work_of
from ampdoctor.measure import schedule, stats
from ampdoctor.measure.schedule import FEWEST_ROUNDS, SLOW_STEP_S, Rounds
from ampdoctor.measure.stats import WIDEST_REACH
from ampdoctor.measure.stepper import Stepper
from ampdoctor.measure.timings import Tally, Timing
from ampdoctor.probe import wire
from ampdoctor.process.pool import ENDLESS, LaunchLost, ProcessPool
from ampdoctor.record.profile import Device
from ampdoctor.record.results import Comparison
from ampdoctor.record.script import Script

_Reply = TypeVar("_Reply")

_MOST_LAUNCHES_PER_SETTING = 4
_MOST_TRIES_TO_ASK, _MOST_TAKES_OF_A_BLOCK = 3, 5
# A small budget is better spent on enough short blocks than on too few long ones.
_BLOCKS_WANTED, _SHORTEST_BLOCK_S = 8, 0.01
# A GPU's queue is empty when a block begins, which must stay a small part of even a brief one.
_FEWEST_BRIEF_GPU_STEPS = 8
# A launch that a leak cuts short must still hold this many blocks.
_BLOCKS_BEFORE_MEMORY_ENDS = 40
# A GPU's step that waits this much for workers runs at their pace. On a CPU it would compete with them.
_PACED_SHARE = 0.2
_RUNNING_ON_S = 10.0
_PAUSED_ONCE = (
    "The script validated or sampled for about {:.1f} s at its start, and not again in {:,} steps. If it does so "
    "later, the job gains less than the step."
)


@dataclass(frozen=True)
class Timed:
    timings: list[Timing]  # in the order in which they were given
    stopped_because: str


@dataclass(frozen=True)
class Race:
    reference: Timing
    challenger: Timing
    comparison: Comparison | None  # None if the challenger cannot run


@dataclass(frozen=True)
class Answer(Generic[_Reply]):
    replies: list[_Reply]  # one for each rank, or none
    error: str | None = None


class TimingInterrupted(KeyboardInterrupt):
    def __init__(self, timed: Timed) -> None:
        self.timed = timed


class Timer:
    def __init__(self, pool: ProcessPool, device: Device, script: Script) -> None:
        self.pool, self.on_gpu = pool, device.kind in ("cuda", "rocm")
        self._stepper = Stepper(pool, device, script)
        self.outside = self._stepper.outside
        self._fewest_brief_steps = 1 if device.kind == "cpu" else _FEWEST_BRIEF_GPU_STEPS
        self._has_workers = device.kind != "cpu" and bool(script.loader and script.loader.workers)
        self._round = 0
        self._round_steps = (0, 0)  # timed and untimed, where all blocks of a round get the same batches
        self._block_s = schedule.BLOCK_S
        self._most_steps = ENDLESS  # in a block

    @property
    def notes(self) -> dict[str, str]:
        return dict(self._stepper.notes)

    @property
    def edit_obstacles(self) -> dict[str, str]:
        return dict(self._stepper.edit_obstacles)

    @property
    def tokens(self) -> float | None:
        """That a step of `generate` makes."""
        return self._stepper.tokens

    @property
    def batches_vary(self) -> bool:
        return self._stepper.shapes.vary

    @property
    def usual_length(self) -> int | None:
        """Of sequences that vary."""
        return (self.batches_vary and self._stepper.shapes.counts.usual_length) or None

    def compare(
        self,
        timings: Sequence[Timing],
        reference: Timing,
        seconds: float,
        minor: Collection[Timing] = (),
        widest: float = WIDEST_REACH,
    ) -> Timed:
        """Adds blocks to `timings`. `reference` is one of them, or has been timed earlier."""
        tallies = {timing: Tally(timing) for timing in (*timings, reference)}
        chosen = [tallies[timing] for timing in timings]
        pool = self.pool
        self._block_s = max(_SHORTEST_BLOCK_S, min(schedule.BLOCK_S, seconds / (_BLOCKS_WANTED * len(timings))))
        rounds = Rounds(
            tallies[reference],
            self._time_round,
            pool.clock,
            pool.clock() + seconds,
            minor=[tallies[timing] for timing in minor],
            has_room=self._has_room,
            grace=seconds / 2,
            widest=widest,
        )
        try:
            reason = self._run(chosen, rounds)
        except KeyboardInterrupt:
            raise TimingInterrupted(Timed([tally.timing for tally in chosen], "it was interrupted")) from None
        too_short = "the script ends before a warm step can be timed"
        for tally in chosen:
            self._spread_new_shapes(tally)
        self._stepper.shapes.fix()
        found = [tally.timing for tally in chosen]
        if len(found) == 2:
            evened = stats.with_even_loading(found[0].blocks, found[1].blocks)
            found = [replace(each, blocks=blocks) for each, blocks in zip(found, evened, strict=True)]
        return Timed([each if each.blocks or each.error else replace(each, error=too_short) for each in found], reason)

    def time(self, timing: Timing, seconds: float, against: Timing | None = None) -> Timing:
        return self.compare([timing], against or timing, seconds).timings[0]

    def race(
        self,
        challenger: Timing,
        reference: Timing,
        looks: Iterable[float],
        beside: bool = True,
        widest: float = WIDEST_REACH,
        compile_timeout: float | None = None,
        is_promising: Callable[[Comparison], bool] = stats.is_promising,
    ) -> Race:
        """Times `challenger` for each of `looks`, in seconds, until it is more than promising."""
        comparison, self._stepper.compile_timeout = None, compile_timeout
        for seconds in looks:
            *again, challenger = self.compare(
                [reference] * beside + [challenger], reference, seconds, (), widest
            ).timings
            reference = again[0] if again else reference
            comparison = (
                stats.compare(reference.blocks, challenger.blocks) if challenger.ran and reference.blocks else None
            )
            if comparison is None or not is_promising(comparison):
                break
        self._stepper.compile_timeout = None
        return Race(reference, challenger, comparison)

    def surer_reference(self, reference: Timing, other: Timing, seconds: float) -> Timing:
        """Where a gain across processes is in doubt, the reference's old timing may be why. It is then timed anew."""
        if seconds <= 0 or not (reference.blocks and other.ran):
            return reference
        if not stats.may_be_drift(stats.compare(reference.blocks, other.blocks)):
            return reference
        again = self.time(reference.anew(), seconds)
        return again if again.blocks else reference

    def await_pause(self, timing: Timing, seconds: float) -> None:
        """Runs on until the script validates or samples again, which tells how often it does."""
        step_s = timing.step_s or 1.0
        self._run_on(timing, seconds, lambda: self.outside.is_awaited(step_s))
        if self.outside.is_awaited(step_s) and self.pool.lifetime is None:
            self._stepper.notes["outside"] = _PAUSED_ONCE.format(self.outside.early_s, self.outside.steps_seen)

    def outside_ratio(self, timing: Timing) -> float | None:
        """With a larger batch, the script first runs on to where it paused as written, if that is near enough."""
        steps, work = self.outside.steps_to_a_pause() or 0, work_of(timing.setting)
        if (
            work > 1
            and self.outside.is_notable(timing.step_ms)
            and steps * work * timing.step_ms < 1000 * _RUNNING_ON_S
        ):
            self._run_on(timing, 2 * _RUNNING_ON_S, lambda: self.pool.step < steps)
        return self.outside.ratio(timing)

    def _run_on(self, timing: Timing, seconds: float, is_wanted: Callable[[], bool]) -> None:
        pool, stepper = self.pool, self._stepper
        deadline, tally = pool.clock() + seconds, Tally(timing.anew())
        steps = schedule.block_steps(timing.step_s or 1.0)
        pool.limit_steps(stepper.leaks.reach(timing.setting))
        with contextlib.suppress(LaunchLost), pool.lock.take():
            while is_wanted() and pool.is_warm(timing) and pool.steps_left(timing) > steps and pool.clock() < deadline:
                pool.options.progress("Running on, to see how often the script validates")
                stepper.block(tally, steps)

    def ask(self, timing: Timing, order: wire.Order[_Reply]) -> Answer[_Reply]:
        """Has an order carried out under a warm setting. A failure here says nothing against its timing."""
        pool, stepper, tally = self.pool, self._stepper, Tally(timing.anew())
        pool.limit_steps(stepper.leaks.reach(timing.setting))
        for _ in range(_MOST_TRIES_TO_ASK):
            if tally.error is not None:
                break
            try:
                pool.reserve(tally.timing, order.length + (0 if pool.is_warm(tally.timing) else timing.warm_up_steps))
                if not pool.is_warm(tally.timing):
                    spare = max(1, pool.steps_left(tally.timing) - order.length)
                    stepper.warm_up(tally, min(timing.warm_up_steps, spare))
                with stepper.lock_for(timing):
                    return Answer(stepper.send(tally, order))
            except LaunchLost:
                continue
        return Answer([], tally.error or "the script ended first")

    def _run(self, tallies: list[Tally], rounds: Rounds) -> str:
        pool, reason, pending = self.pool, "", tallies
        tries = dict.fromkeys(tallies, 0)
        while pending := [each for each in pending if each.error is None and tries[each] < _MOST_LAUNCHES_PER_SETTING]:
            batch = self._next_batch(pending)
            try:
                for tally in batch:
                    tries[tally] += 1
                    began = pool.clock()
                    self._prepare(tally)
                    if tally.timing.starts_slowly or pool.options.budget is None:
                        rounds.deadline += pool.clock() - began  # or a long warm-up would leave the fewest rounds
                with pool.lock.take():
                    reason = rounds.run(batch, self._round)
                unfinished = [each for each in batch if len(each.blocks) < rounds.fewest_blocks(each)]
                pending = [each for each in pending if each not in batch or each in unfinished]
                if unfinished:
                    pool.release()
            except LaunchLost:
                reason = reason or "the script ended"
                for tally in batch:
                    tries[tally] -= any(other.error for other in batch)  # it was not this setting's fault
        return reason

    def _next_batch(self, pending: list[Tally]) -> list[Tally]:
        """The settings that can share a launch. A short script is shared out so that each gets its fewest rounds."""
        pool, leaks = self.pool, self._stepper.leaks
        first = next((each for each in pending if pool.serves(each.timing, for_timing=True)), pending[0]).timing
        pool.limit_steps(leaks.reach(first.setting))
        # Beside a setting that leaks, the others' blocks would be too short to show their steady pace.
        batch = [
            each
            for each in pending
            if pool.can_share(each.timing, first) and leaks.reach(each.timing.setting) == leaks.reach(first.setting)
        ]

        def needs(tally: Tally) -> int:
            return tally.timing.warm_up_steps + FEWEST_ROUNDS * min(2, schedule.block_steps(tally.step_s or 1))

        is_spent = self._is_nearly_spent(batch, pool.steps_left(first))
        pool.reserve(first, ENDLESS if is_spent else sum(map(needs, batch[:2])), for_timing=True)
        left = pool.steps_left(first)
        while len(batch) > 1 and sum(map(needs, batch)) > left:
            batch.pop()
        self._most_steps = _longest_block(batch, left)
        return batch

    def _is_nearly_spent(self, batch: list[Tally], left: int) -> bool:
        """Whether the launch's last steps would make blocks so short that their edges lengthen them."""
        wanted = min(self._fewest_brief_steps, max(schedule.block_steps(each.step_s or 1) for each in batch))
        is_late = 2 * left < (self.pool.lifetime or 0)
        return is_late and not self.pool.several_nodes and _longest_block(batch, left) < wanted

    def _prepare(self, tally: Tally) -> None:
        timing = tally.timing
        if not (self.pool.is_warm(timing) and timing.step_s is not None):
            wanted = max(timing.warm_up_steps, self._most_steps)
            self._stepper.warm_up(tally, max(1, min(self.pool.steps_left(timing) - 1, wanted)))

    def _steps_for(self, timing: Timing, brief: bool = False) -> tuple[int, int]:
        """The steps to time, and the untimed ones before them in which the last variant's effects fade."""
        step_s, most = timing.step_s or 1.0, min(self._most_steps, self._stepper.most_steps_with_new_shapes())
        if reach := self._stepper.leaks.reach(timing.setting):
            most = min(most, max(1, reach // _BLOCKS_BEFORE_MEMORY_ENDS))
        steps = min(schedule.block_steps(step_s, self._block_s), most)
        supply = self._stepper.supply
        workers, waits = supply.workers_for(timing), supply.keeps_waiting(timing)
        if workers > 1 and waits and most > workers:
            # Workers deliver their batches in bursts.
            steps = -(-steps // workers) * workers
        elif brief and not (waits and (workers or supply.has_own_queue)):
            steps = min(steps, max(self._fewest_brief_steps, schedule.block_steps(step_s, schedule.BRIEF_BLOCK_S)))
        return steps, int(step_s < SLOW_STEP_S and most > 1)

    def _has_room(self, tallies: list[Tally]) -> bool:
        return self.pool.steps_left(tallies[0].timing) >= sum(sum(self._steps_for(each.timing)) for each in tallies)

    def _time_round(self, tally: Tally, number: int, brief: bool) -> None:
        stepper, is_first = self._stepper, self._round != number + 1
        self._round = number + 1
        self.pool.options.progress(f"Timing {tally.timing.name}, round {len(tally.blocks) + 1}")
        steps, settle = self._steps_for(tally.timing, brief)
        if is_first:
            # Its first steps' batches were fetched before it.
            self._round_steps = (steps, settle + 1) if stepper.shapes.vary else (0, 0)
        is_matched = self._round_steps[0] > 0
        steps, settle = self._round_steps if is_matched else (steps, settle)
        if not is_matched:
            spare = self.pool.steps_left(tally.timing) - steps
            settle = max(settle, min(spare, stepper.supply.steps_to_settle(tally.timing)))
        for _ in range(_MOST_TAKES_OF_A_BLOCK):
            block, is_sound = (
                stepper.steady_block(tally, steps, settle, number)
                if is_matched
                else stepper.block(tally, steps, settle)
            )
            wanted = steps if is_matched else self._steps_for(tally.timing, brief)[0]
            if steps < wanted == stepper.supply.workers_for(tally.timing):
                steps, is_sound = wanted, False  # only this block has shown that the workers set the pace
            if is_sound or self.pool.steps_left(tally.timing) < steps + settle:
                break
            if not is_matched:
                spare = self.pool.steps_left(tally.timing) - steps
                settle = min(spare, stepper.supply.steps_to_drain + (stepper.supply.workers_for(tally.timing) == 0))
        block.round = number
        block.paced = self._has_workers and block.loader_ms > _PACED_SHARE * block.step_ms
        block.loads_itself = stepper.supply.loads_itself(tally.timing)
        if block.paced and block.steps >= (workers := stepper.supply.workers_for(tally.timing)):
            # Shorter ones were taken before the workers were known to set the pace, and hold a part of a burst.
            tally.timing = replace(tally.timing, blocks=tuple(each for each in tally.blocks if each.steps >= workers))
        tally.add(block)
        self._spread_new_shapes(tally)

    def _spread_new_shapes(self, tally: Tally) -> None:
        shapes, timing = self._stepper.shapes, tally.timing
        if any(block.steady_ms for block in timing.blocks):
            blocks = shapes.spread_over(timing.blocks, timing.setting)
            tally.timing = replace(timing, blocks=blocks, new_shapes=shapes.of(timing.setting))


def _longest_block(batch: list[Tally], steps_left: int) -> int:
    spare = steps_left - sum(each.timing.warm_up_steps + 1 for each in batch)
    return max(1, spare // (len(batch) * (FEWEST_ROUNDS + 2)) - 1)
