"""Profiles an arm, after all timing is done, and fits the result to its timed step."""

import contextlib
import gzip
import shutil
from pathlib import Path
from statistics import fmean

from ampdoctor.errors import BadInput
from ampdoctor.measure import stats
from ampdoctor.measure.arms import Arm
from ampdoctor.measure.bench import Bench
from ampdoctor.measure.launch import Message
from ampdoctor.measure.schedule import SLOW_STEP_S
from ampdoctor.record.profile import Profile
from ampdoctor.record.results import shapes_vary
from ampdoctor.traces.ledger import scaled_to
from ampdoctor.traces.readers import read_timeline
from ampdoctor.traces.summary import summarise

_PROFILED_S = 0.1
_LITTLE_SPACE = 100 << 20
_MOST_STEPS, _STEPS_WITH_NEW_SHAPES = 3, 4
_MOST_TAKES = 3


def profile_ranks(bench: Bench, arm: Arm, on_gpu: bool, briefly: bool) -> list[Profile]:
    """One profile for each rank, as recorded; none if that failed."""
    session, step_s = bench.session, arm.step_s or 1.0
    steps = 1 if briefly else max(1, min(_MOST_STEPS, int(_PROFILED_S / step_s)))
    any_shape = shapes_vary(arm.blocks)
    if not briefly and any_shape and step_s < 1:
        steps = _STEPS_WITH_NEW_SHAPES
    settle = int(step_s < SLOW_STEP_S)
    if session.lifetime is not None and session.lifetime < steps + settle + 4:
        steps, settle = 1, 0
    session.options.progress(f"Profiling {arm.name}")
    # A failure under the profiler says nothing against the timings.
    stand_in = arm if arm.alone else arm.untimed()
    replies = _record_usual_steps(bench, stand_in, steps, settle, any_shape)
    session.profiled = True
    if replies is None:
        _note_failure(bench, arm, stand_in.error or "the script ended first")
    profiles = []
    for rank, reply in enumerate(replies or []):
        path = Path(reply["trace"])
        try:
            profiles.append(summarise(read_timeline(path), on_gpu))
        except BadInput:
            _note_failure(bench, arm, "the profiler wrote no readable trace")
            return []
        suffix = f".rank{rank}" if rank else ""
        with contextlib.suppress(OSError), path.open("rb") as raw:
            with gzip.open(session.folder / f"{arm.name}{suffix}.json.gz", "wb", compresslevel=1) as packed:
                shutil.copyfileobj(raw, packed)
            path.unlink()
    return profiles


def _record_usual_steps(bench: Bench, arm: Arm, steps: int, settle: int, any_shape: bool) -> list[Message] | None:
    """Tries again where the steps met an epoch's end: its short batch, its validation or its new workers."""
    kept: list[Message] | None = None
    for _ in range(_MOST_TAKES):
        replies = bench.ask(arm, {"do": "profile", "steps": steps, "settle": settle}, steps + settle)
        if replies is None:
            break
        for reply in kept or []:
            Path(reply["trace"]).unlink(missing_ok=True)
        kept = replies
        if not any(reply["interrupted"] or (reply["new_shapes"] > 0 and not any_shape) for reply in replies):
            break
    return kept


def _note_failure(bench: Bench, arm: Arm, reason: str) -> None:
    folder = bench.session.folder
    if shutil.disk_usage(folder).free < _LITTLE_SPACE:
        reason = f"the disk that holds {folder} is nearly full. Free some space, or set AMPDOCTOR_HOME"
    bench.session.notes.setdefault("unprofiled", f"{arm.name} could not be profiled: {reason}.")


def fitted(profile: Profile, arm: Arm, rank: int) -> Profile:
    loader_ms = fmean(block.rank_loader_ms[rank] if block.rank_loader_ms else block.loader_ms for block in arm.blocks)
    return scaled_to(profile, stats.mean_ms(arm.blocks), loader_ms)
