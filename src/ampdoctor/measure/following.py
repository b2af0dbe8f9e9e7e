"""Follows one setting from the script's start, for as long as its values stay finite."""

import math
import time
from dataclasses import dataclass, field
from statistics import linear_regression

from msgspec.structs import replace

from ampdoctor.changes import describe
from ampdoctor.measure.twin.runs import twin_of
from ampdoctor.probe import wire
from ampdoctor.process.configuration import for_probe
from ampdoctor.process.ended import Ended
from ampdoctor.process.launch import Running
from ampdoctor.process.pool import LaunchLost, ProcessPool
from ampdoctor.process.precision_errors import mixes_dtypes
from ampdoctor.record.numbers import LIMITS, Inspection, Overflow, Trend
from ampdoctor.record.replies import saved_as
from ampdoctor.record.setting import Setting

BOTH_PASSES = wire.Inspect(derivatives=True)
_MOST_STEPS_AN_ORDER = 50
# Batches differ, so a smaller rise is no trend.
_SMALLEST_RISE = 1.2


@dataclass
class Followed:
    steps: int = 0
    skipped: int = 0
    overflow: Overflow | None = None
    passed_over_in: int | None = None  # the first step with a batch from which no update followed
    failure: str | None = None
    has_quit: bool = False  # with no error, but in mid-step
    inspections: list[Inspection] = field(default_factory=list)
    recasts_all: bool = True  # otherwise the code around a model with half weights has kept the script's dtype

    @property
    def ending(self) -> str | None:
        """How the script stopped before its time, if it did."""
        return self.failure or ("it left its loop" if self.has_quit else None)

    def trend(self) -> Trend | None:
        latest = self.inspections[-1].nearest_limit if self.inspections else None
        if latest is None:
            return None
        points = [
            (seen.step, each.largest) for seen in self.inspections for each in seen.ranges if each.place == latest.place
        ]
        # Inspections are twice as far apart each time, so the last few cover most of the run.
        recent, reach = points[-4:], None
        if len(recent) > 2 and latest.largest > _SMALLEST_RISE * recent[0][1]:
            slope = linear_regression(*zip(*recent, strict=True)).slope
            reach = math.ceil(points[-1][0] + (LIMITS[latest.dtype] - latest.largest) / slope) if slope > 0 else None
        return Trend(latest, points, reach)


def follow(
    pool: ProcessPool,
    setting: Setting,
    steps: int,
    seconds: float,
    last: wire.Inspect | None = None,
    times: int = 1,
    until_passed_over: bool = False,
) -> Followed:
    """With `last`, only that inspects, so many `times`. Otherwise the ranges are inspected now and then."""
    for recasts_all in (True, False):
        followed = Followed(recasts_all=recasts_all)
        try:
            with pool.twin(twin_of(setting), wire.Conditions(0, recasts_all=recasts_all)) as launch, pool.lock.take():
                _follow(
                    pool, launch, setting, followed, steps, time.monotonic() + seconds, last, times, until_passed_over
                )
        except Ended as ended:
            followed.steps = max(followed.steps, ended.status.progress.step)
            followed.overflow = followed.overflow or next(
                (saved_as(each.overflow, Overflow) for each in ended.statuses if each.overflow), None
            )
            followed.failure = None if ended.is_clean else ended.headline
            followed.has_quit = ended.is_clean and ended.status.is_in_mid_step
        except LaunchLost as lost:
            followed.failure = lost.failure.detail
        if followed.overflow or not mixes_dtypes(followed.failure or ""):
            break
    return followed


def first_cause(pool: ProcessPool, setting: Setting, first: int, last: int, seconds: float) -> Overflow | None:
    """A forward operator of the last of these steps, or a derivative that spoilt the gradients before that.

    It takes another start. Outside a model an operator cannot be run again, and later steps may have broken weights.
    """
    first = max(1, first)
    followed = follow(pool, setting, first - 1, seconds, BOTH_PASSES, last - first + 1)
    seen = [*(each.overflow for each in followed.inspections), followed.overflow]
    found = (each for each in seen if each and each.place.op and first <= (each.step or 0) <= last)
    return next((each for each in found if each.derivative_of or (each.step == last and not each.backward)), None)


def _follow(
    pool: ProcessPool,
    launch: Running,
    setting: Setting,
    followed: Followed,
    steps: int,
    deadline: float,
    last: wire.Inspect | None,
    times: int,
    until_passed_over: bool,
) -> None:
    def inspect(order: wire.Inspect) -> Inspection:
        return saved_as(launch.request(order, for_probe(setting), pool.options.timeout)[0], Inspection)

    inspected_at = 0
    while followed.steps < steps and time.monotonic() < deadline:
        pool.options.progress(f"Following the values of {describe(setting)}, step {followed.steps}")
        order = wire.CheckFinite(True, min(steps - followed.steps, _MOST_STEPS_AN_ORDER, max(4, followed.steps // 2)))
        replies = launch.request(order, for_probe(setting), pool.options.timeout)
        followed.steps, followed.skipped = followed.steps + order.steps, followed.skipped + replies[0].skipped
        followed.passed_over_in = followed.passed_over_in or replies[0].passed_over_in
        if first := next((reply.first for reply in replies if reply.first), None):
            followed.overflow = saved_as(first, Overflow)
            if first.place.op is None and (later := inspect(BOTH_PASSES).overflow):
                followed.overflow = replace(later, step=first.step)
            return
        if until_passed_over and followed.passed_over_in:
            return
        if last is None and not until_passed_over and followed.steps >= 2 * inspected_at:
            followed.inspections.append(inspect(wire.Inspect()))
            followed.steps = inspected_at = followed.steps + 1
    for _ in range(times):  # the script may end in any of them
        followed.inspections.append(inspect(last or wire.Inspect()))
