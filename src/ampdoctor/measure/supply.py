"""Where workers prepare batches ahead, a short block can live on those that piled up before it."""

import math
from collections import defaultdict, deque
from collections.abc import Collection
from statistics import median

from ampdoctor.changes import options_of, specs_of
from ampdoctor.measure.timings import Timing
from ampdoctor.probe import wire
from ampdoctor.record.results import Block
from ampdoctor.record.script import Script
from ampdoctor.remedies import catalog

_BLOCKS_REMEMBERED = 8
_WAITING_SHARE = 0.2  # of a step, from which the loader sets its pace
_DRAINED_SHARE = 0.05  # of a block's batches
_LONGEST_DRAIN_S = 2.0
# The workers' pace wavers by this much.
_WAVERING = 1.15


class Supply:
    def __init__(self, script: Script, on_cpu: bool) -> None:
        self.has_own_queue = script.queue is not None
        self._loads_on_host = bool(script.loader and script.loader.on_host)
        self.steps_to_drain = 0  # before a block that is to replace the latest one
        self._workers, self._on_cpu = script.loader.workers if script.loader else 0, on_cpu
        self._workers_by_process: dict[str, int] = {}  # an edit or an argument may have changed them
        self._latest: deque[Block] = deque(maxlen=_BLOCKS_REMEMBERED)  # of any setting, warm-ups too
        self._latest_key = ""  # of that block's setting
        self._paces_ms: dict[tuple[str, int], list[float]] = defaultdict(list)  # by process and workers

    def note_workers(self, timing: Timing, workers: int) -> None:
        self._workers_by_process[timing.lasting_key] = workers

    def workers_for(self, timing: Timing) -> int:
        added = (catalog()[use.name].workers(options_of(use)) for use in timing.setting.remedies)
        return max([self._workers, self._workers_by_process.get(timing.lasting_key, 0), *added])

    def loads_itself(self, timing: Timing) -> bool:
        return self._loads_on_host and not (self.workers_for(timing) or self.has_own_queue or _bypasses_loader(timing))

    def keeps_waiting(self, timing: Timing) -> bool:
        # Workers are added only where the step waits for them.
        is_added, paces = self.workers_for(timing) > self._workers, self._paces_for(timing)
        would_wait = bool(paces) and 1000 * (timing.step_s or math.inf) < median(paces)
        return is_added or would_wait or _waits(timing.blocks[-1:]) or _waits(self._latest)

    def steps_to_settle(self, timing: Timing) -> int:
        """Or a block would begin inside a burst of batches whose first steps took another setting's time."""
        is_paced = _waits(list(self._latest)[-1:]) or _waits(self._latest)
        return self.workers_for(timing) if is_paced and timing.setting.key != self._latest_key else 0

    def sustains(self, timing: Timing, block: Block, settle: int, replies: list[wire.BlockResult]) -> bool:
        """Whether the workers could keep up this block's pace."""
        self._latest.append(block)
        self._latest_key = timing.setting.key
        drained = [reply for reply in replies if _drained_queue(reply, block.steps, self.has_own_queue)]
        stored = [_steps_to_drain(reply, block.steps) for reply in drained if self.has_own_queue]
        self.steps_to_drain = max([self._steps_until_waiting(timing, block, settle, replies[0]), *stored])
        if _waits([block]) and not drained and block.steps >= self.workers_for(timing) > 0:
            self._paces_for(timing).append(block.step_ms)
        return not (drained or self.steps_to_drain)

    def _paces_for(self, timing: Timing) -> list[float]:
        """On a CPU the workers compete with the step, so each setting gives them another pace."""
        is_unknowable = self._on_cpu or _bypasses_loader(timing)
        return [] if is_unknowable else self._paces_ms[timing.lasting_key, self.workers_for(timing)]

    def _steps_until_waiting(self, timing: Timing, block: Block, settle: int, reply: wire.BlockResult) -> int:
        """For a block that outran the workers' known pace, with too few steps for their queue to show it."""
        paces = self._paces_for(timing)
        if not paces or _waits([block]) or _WAVERING * block.step_ms > median(paces):
            return 0
        stored = max(reply.queued[0] or 0, 2 * self.workers_for(timing))
        steps = math.ceil(min(stored / (1 - block.step_ms / median(paces)), 1000 * _LONGEST_DRAIN_S / block.step_ms))
        if settle < steps / _WAVERING:
            return steps
        paces.clear()  # they have become faster, as when a disk's cache has filled
        return 0


def _bypasses_loader(timing: Timing) -> bool:
    return any(spec.bypasses_loader for spec in specs_of(timing.setting))


def _waits(blocks: Collection[Block]) -> bool:
    return sum(block.loader_ms for block in blocks) > _WAITING_SHARE * sum(block.step_ms for block in blocks)


def _drained_queue(reply: wire.BlockResult, steps: int, is_own: bool) -> bool:
    """Whether the block used batches that were prepared before it. A loader's count wavers by one."""
    before, after = reply.queued
    wavering = 0 if is_own else 1
    return before is not None and after is not None and before - after > max(wavering, _DRAINED_SHARE * steps)


def _steps_to_drain(reply: wire.BlockResult, steps: int) -> int:
    """A loader holds a few batches, but the script's own queue may hold any number."""
    working_s = max(1e-6, reply.seconds - reply.loader_seconds) / steps
    return min(reply.queued[1] or 0, int(_LONGEST_DRAIN_S / working_s))
