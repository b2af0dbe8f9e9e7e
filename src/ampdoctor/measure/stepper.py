"""Runs steps under one setting: warms it up, times single blocks, and notes its crashes."""

import contextlib
import time
from dataclasses import replace
from typing import TypeVar

from ampdoctor.changes import work_of
from ampdoctor.measure import schedule
from ampdoctor.measure.leaks import Leaks
from ampdoctor.measure.new_shapes import ShapeCosts
from ampdoctor.measure.outside import OutsideTime
from ampdoctor.measure.supply import Supply
from ampdoctor.measure.timings import Tally, Timing
from ampdoctor.probe import wire
from ampdoctor.process.failures import Blame, Failure, Mishap
from ampdoctor.process.pool import ENDLESS, LaunchLost, ProcessPool
from ampdoctor.record.profile import Device
from ampdoctor.record.results import Block
from ampdoctor.record.script import Script

_Reply = TypeVar("_Reply")

_MB = 2**20
_UNKNOWN_MEMORY_MB = 16_384
# A leak may fill this much before the script is restarted. The CPU's memory is also other programs'.
_USABLE_MEMORY, _USABLE_HOST_MEMORY = 0.7, 0.25
# A remedy that needs no compiler has hung if it takes this much longer than its steps should.
_PATIENCE_S, _PATIENCE_FACTOR = 60, 20
_LONGEST_COLD_BLOCK_S = 1.0
_OWN_PROFILER = (
    "The script's own profiler was on during the timing. It slows the host, and half precision most, since that "
    "launches more operators. Take it out and run again."
)


class Stepper:
    """Where the launch is lost, its methods note what that shows in the tally, and raise `LaunchLost`."""

    def __init__(self, pool: ProcessPool, device: Device, script: Script) -> None:
        usable = _USABLE_HOST_MEMORY if device.kind == "cpu" else _USABLE_MEMORY
        self.leaks = Leaks((device.memory_mb or _UNKNOWN_MEMORY_MB) * usable)
        self.edit_obstacles: dict[str, str] = {}  # what remedies have had to handle, and their edits would not
        self.notes: dict[str, str] = {}
        self.compile_timeout: float | None = None
        self.shapes = ShapeCosts(script.job_steps)
        self.tokens: float | None = None  # that a step makes as written
        self.outside = OutsideTime()
        self.supply, self._pool = Supply(script, device.kind == "cpu"), pool
        self._cold_shapes = 0  # in the latest block
        self._cold_shape_s: dict[str, float] = {}  # by setting: the least that a step with a new shape has taken
        self._input_values = self._usual_steps = 0  # in the blocks with the script's own batch size

    def send(self, tally: Tally, order: wire.Order[_Reply]) -> list[_Reply]:
        timing, timeout = tally.timing, self._pool.options.timeout
        if timing.starts_slowly:
            timeout = self.compile_timeout or timeout
        elif timing.setting.remedies:
            timeout = min(timeout, _PATIENCE_S + _PATIENCE_FACTOR * order.length * (timing.step_s or 1))
        try:
            return self._pool.request(timing, order, timeout, timing.crashes)
        except LaunchLost as lost:
            tally.timing = _after(lost.failure, timing)
            raise

    def lock_for(self, timing: Timing) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if timing.starts_on_the_host else self._pool.lock.take()

    def warm_up(self, tally: Tally, most_steps: int = ENDLESS) -> None:
        setting = tally.timing.setting
        if (setting.edits or setting.args) and not self._pool.serves(tally.timing):
            loader = self.send(tally, wire.Observe(0))[0].script.loader
            self.supply.note_workers(tally.timing, loader.workers if loader else 0)
        with self.lock_for(tally.timing):
            self._pool.options.progress(f"Warming up {tally.timing.name}")
            began = time.monotonic()
            replies = self.send(tally, wire.CheckFinite())
            first_s = time.monotonic() - began
            tally.timing = replace(tally.timing, finite=tally.timing.finite and all(each.finite for each in replies))
            step_s, excess_s = tally.step_s or first_s, 0.0
            if most_steps > 1:
                fewest = tally.timing.warm_up_steps - 1
                step_s, excess_s = schedule.warm_up(lambda steps: self.block(tally, steps)[0], fewest, most_steps - 1)
        known_ms = tally.timing.warm_up_ms
        warm_up_ms = 1000 * (excess_s + max(0.0, first_s - step_s)) if known_ms is None else known_ms
        tally.timing = replace(tally.timing, step_s=step_s, warm_up_ms=warm_up_ms)
        self._pool.note_warm(tally.timing)

    def steady_block(self, tally: Tally, steps: int, settle: int, round_: int) -> tuple[Block, bool]:
        """On the batches of its round. If their shapes are new, they run again, and the difference is their cost."""
        block, is_sound = self.block(tally, steps, settle, round_)
        setting, cold = tally.timing.setting, self._cold_shapes
        if cold and not self.shapes.is_slight(setting, block.step_ms):
            first, (block, is_sound) = block, self.block(tally, steps, settle, round_)
            if self._cold_shapes:
                return block, is_sound  # its batches cannot be repeated
            block.new_shapes += first.new_shapes
            self.shapes.note(setting, first, block, cold, round_)
        block.steady_ms = block.step_ms
        return block, is_sound

    def block(self, tally: Tally, steps: int, settle: int = 0, round_: int | None = None) -> tuple[Block, bool]:
        """Also tells whether the block is sound."""
        replies = self.send(tally, wire.TimeBlock(steps, settle, round_))
        self._check_health(tally, replies)
        first = replies[0]
        if first.profiling:
            self.notes["own-profiler"] = _OWN_PROFILER
        self.shapes.count(first.shapes)
        self._cold_shapes = max(reply.cold_shapes for reply in replies)
        if self._cold_shapes:
            key, each_s = tally.timing.setting.key, first.seconds / self._cold_shapes
            self._cold_shape_s[key] = min(each_s, self._cold_shape_s.get(key, each_s))
        work = steps * self._work(tally.timing, first, steps)
        waits = [1000 * reply.loader_seconds / work for reply in replies]
        block = Block(
            self._pool.launches,
            -1,
            steps,
            max(1e-6, 1000 * max(reply.seconds for reply in replies) / work),
            max(waits),
            max(reply.peak_bytes for reply in replies) / _MB,
            max(reply.bytes_in_use[1] - reply.bytes_in_use[0] for reply in replies) / _MB / steps,
            first.skipped,
            first.new_shapes,
            waits if len(replies) > 1 else [],
            broken_losses=sum(reply.broken_losses for reply in replies),
            passed_over=first.passed_over,
        )
        self._pool.room.note_tensors(block.peak_memory_mb)
        self.outside.note(self._pool.launches, tally.timing, first.pauses, self._pool.step, work / steps)
        if self.leaks.note(tally.timing.setting, block.growth_mb, first.bytes_in_use[1] / _MB, self._pool.step):
            self._pool.limit_steps(self.leaks.reach(tally.timing.setting))
        is_sustained = self.supply.sustains(tally.timing, block, settle, replies)
        return block, is_sustained and not any(reply.disturbed for reply in replies)

    def most_steps_with_new_shapes(self) -> int:
        """In a block. Where each shape is compiled, one that is sized by the steady step would take minutes."""
        if not (self.shapes.vary and self._cold_shape_s):
            return ENDLESS
        counts = self.shapes.counts
        new_share = max(counts.once, 1) / counts.steps
        return max(1, int(_LONGEST_COLD_BLOCK_S / (new_share * max(self._cold_shape_s.values()))))

    def _work(self, timing: Timing, reply: wire.BlockResult, steps: int) -> float:
        """What a step did, in steps as written. Another precision may well generate a longer text."""
        if reply.tokens:
            self.tokens = self.tokens or reply.tokens / steps
            return reply.tokens / steps / self.tokens
        meant = work_of(timing.setting)
        if meant == 1:
            self._input_values, self._usual_steps = self._input_values + reply.input_values, self._usual_steps + steps
        if meant == 1 or not (self._input_values and reply.input_values):
            return 1.0
        # A batch grows only as far as the data set allows, and only if it comes from the loader.
        return min(meant, reply.input_values / steps * self._usual_steps / self._input_values)

    def _check_health(self, tally: Tally, replies: list[wire.BlockResult]) -> None:
        self.edit_obstacles.update(replies[0].edit_obstacles)
        if problem := next((reply.problem for reply in replies if reply.problem), None):
            tally.timing = replace(tally.timing, error=problem)
            raise LaunchLost(Failure(Blame.THIS_SETTING, problem))
        if all(reply.weights_finite for reply in replies):
            return
        mishap = Mishap(tally.timing.setting.key, self._pool.step, "the weights stopped being finite")
        self._pool.note_mishap(tally.timing, mishap)
        # NaN weights would spoil every other variant, and run faster too. Alone, a setting shows if it was the cause.
        if tally.timing.alone or self._pool.several_nodes:
            tally.timing = replace(tally.timing, finite=False)
            return
        tally.timing = replace(tally.timing, alone=True)
        self._pool.release()
        raise LaunchLost(Failure(Blame.ANOTHER_SETTING))


def _after(failure: Failure, timing: Timing) -> Timing:
    return replace(
        timing,
        crashes=timing.crashes + (failure.blame is not Blame.NOTHING),
        alone=timing.alone or failure.blame is Blame.ANOTHER_SETTING,
        error=failure.detail if failure.blame is Blame.THIS_SETTING else timing.error,
    )
