"""Profiles a setting, after all timing is done, and fits the result to its timed step."""

import contextlib
import gzip
import math
import shutil
from pathlib import Path
from statistics import fmean

from ampdoctor.errors import BadInput
from ampdoctor.measure.schedule import PROFILED_ROUND, SLOW_STEP_S
from ampdoctor.measure.timer import Answer, Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.probe import wire
from ampdoctor.record.profile import Profile
from ampdoctor.record.results import shapes_vary
from ampdoctor.traces.ledger import scaled_to
from ampdoctor.traces.readers import read_timeline
from ampdoctor.traces.summary import summarise

_PROFILED_S = 0.1
_LITTLE_SPACE = 100 << 20
_MOST_STEPS, _STEPS_WITH_NEW_SHAPES = 3, 4
_MOST_TAKES = 3
_MOST_COMPILING = 3  # times the timed step
_STEPS_TO_START = 4  # in which a launch finds its step and warms up


def profile_ranks(timer: Timer, timing: Timing, on_gpu: bool, briefly: bool) -> tuple[list[Profile], str | None]:
    """One profile for each rank, as recorded; or none, and a sentence on why."""
    pool, step_s = timer.pool, timing.step_s or 1.0
    steps = 1 if briefly else max(1, min(_MOST_STEPS, int(_PROFILED_S / step_s)))
    any_shape = shapes_vary(timing.blocks)
    if not briefly and any_shape and step_s < 1:
        steps = _STEPS_WITH_NEW_SHAPES
    order = wire.Profile(steps, int(step_s < SLOW_STEP_S))
    if timer.batches_vary:
        order = wire.Profile(steps, wire.STEPS_FETCHED_AHEAD, PROFILED_ROUND)
    if pool.lifetime is not None and pool.lifetime < order.length + _STEPS_TO_START:
        order = wire.Profile(1)
    pool.options.progress(f"Profiling {timing.name}")
    answer = _record_usual_steps(timer, timing, order, any_shape)
    if answer.error:
        return [], _failure(pool.folder, timing, answer.error)
    profiles = []
    for rank, trace in enumerate(answer.replies):
        path = Path(trace.path)
        try:
            profiles.append(summarise(read_timeline(path), on_gpu))
        except BadInput:
            return [], _failure(pool.folder, timing, "the profiler wrote no readable trace")
        if not (profiles[-1].operators or profiles[-1].busy_ms):  # the whole step would pass for the host's own time
            return [], _failure(pool.folder, timing, "the profiler recorded no operator")
        suffix = f".rank{rank}" if rank else ""
        with contextlib.suppress(OSError), path.open("rb") as raw:
            with gzip.open(pool.folder / f"{timing.name}{suffix}.json.gz", "wb", compresslevel=1) as packed:
                shutil.copyfileobj(raw, packed)
            path.unlink()
    return profiles, None


def _record_usual_steps(timer: Timer, timing: Timing, order: wire.Profile, any_shape: bool) -> Answer[wire.Trace]:
    """Tries again where the steps met an epoch's end: its short batch, its validation or its new workers.

    Likewise where they compiled for longer than the timed steps can have, as for a branch that is first taken now.
    """

    def is_unusual(trace: wire.Trace) -> bool:
        compiled_once = trace.compiling_s > _MOST_COMPILING * order.steps * (timing.step_s or math.inf)
        return trace.interrupted or (not any_shape and (trace.new_shapes > 0 or compiled_once))

    kept = timer.ask(timing, order)
    for _ in range(_MOST_TAKES - 1):
        if not any(map(is_unusual, kept.replies)) or (again := timer.ask(timing, order)).error:
            break
        for trace in kept.replies:
            Path(trace.path).unlink(missing_ok=True)
        kept = again
    return kept


def _failure(folder: Path, timing: Timing, reason: str) -> str:
    if shutil.disk_usage(folder).free < _LITTLE_SPACE:
        reason = f"the disk that holds {folder} is nearly full. Free some space, or set AMPDOCTOR_HOME"
    return f"{timing.name} could not be profiled: {reason}."


def fitted(profile: Profile, timing: Timing, rank: int) -> Profile:
    waits = [block.rank_loader_ms[rank] if block.rank_loader_ms else block.loader_ms for block in timing.blocks]
    return scaled_to(profile, timing.step_ms, fmean(waits), timing.new_shapes_ms)
