"""A setting's memory ledger, and the search for one that fits."""

from collections.abc import Callable
from functools import reduce
from itertools import combinations

from ampdoctor.changes import describe
from ampdoctor.measure.schedule import MEMORY_ROUND
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.probe import wire
from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.replies import saved_as
from ampdoctor.record.setting import Change, Setting

_TIMING_S = 1.5


def memory_of(timer: Timer, timing: Timing) -> MemoryUse | None:
    """Of the rank that needs most."""
    timer.pool.options.progress(f"Measuring the memory of {timing.name}")
    order = wire.MeasureMemory(wire.STEPS_FETCHED_AHEAD, MEMORY_ROUND) if timer.batches_vary else wire.MeasureMemory()
    uses = [reply.use for reply in timer.ask(timing, order).replies if reply.use]
    return saved_as(max(uses, key=lambda use: use.peak_mb), MemoryUse) if uses else None


def memory_after_trials(timer: Timer, timing: Timing) -> MemoryUse | None:
    """Without the copies and graphs of earlier remedies, which can be freed only once another setting is in force."""
    timer.ask(timing, wire.Observe(0))
    timer.pool.forget_all_but([timing.setting])
    return memory_of(timer, timing)


def peak_of(timer: Timer, timing: Timing) -> float | None:
    """A GPU's allocator has seen every timed step. A process's own peak would hold all of torch."""
    if timer.on_gpu and timing.blocks:
        return max(block.peak_memory_mb for block in timing.blocks)
    use = memory_after_trials(timer, timing)
    return use.peak_mb if use else None


def fastest_that_fits(
    timer: Timer,
    base: Setting,
    moves: list[Change],
    limit_mb: float,
    note: Callable[[Timing, float | None], None],
    alone: bool = False,
) -> tuple[Timing, list[Change], float] | None:
    """With its moves and its peak. More moves are combined only while fewer do not fit."""
    for count in range(1, len(moves) + 1):
        fitting = []
        for chosen in combinations(moves, count):
            setting = reduce(Setting.changed, chosen, base)
            timing = timer.time(Timing(" + ".join(map(describe, chosen)), setting, alone=alone), _TIMING_S)
            peak_mb = peak_of(timer, timing) if timing.ran and timing.finite else None
            note(timing, peak_mb)
            fitting += [(timing, list(chosen), peak_mb)] if peak_mb is not None and peak_mb <= limit_mb else []
        if fitting:
            return min(fitting, key=lambda each: each[0].step_ms)
    return None
