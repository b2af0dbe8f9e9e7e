"""`--curve`: the recipe's loss beside fp32's, for as many steps as the user asks."""

from dataclasses import replace
from statistics import fmean

from ampdoctor.measure.twin.agreement import TIGHT
from ampdoctor.measure.twin.runs import Runs
from ampdoctor.probe.wire import Conditions
from ampdoctor.record.results import Curve
from ampdoctor.record.setting import Setting

_LARGEST_CURVE_GAP = 0.1


def compare_curves(runs: Runs, setting: Setting, steps: int) -> Curve | None:
    """Both runs start from the same seed. None for a script that has no loss."""
    conditions = Conditions(0, min(steps, (runs.pool.lifetime or 1 << 60) - 1))
    fp32 = Setting("fp32", env=setting.env, in_recipe=True)
    reference = runs.get(fp32, conditions).losses
    curve = curve_of(reference, runs.get(setting, conditions).losses)
    if curve and not curve.follows and curve.largest_gap is not None:
        # Other kernels draw other dropout masks, and in some jobs that alone moves the curve.
        control = curve_of(reference, runs.get(fp32, replace(conditions, nudge=TIGHT.nudge)).losses)
        curve.chance_gap = control.largest_gap if control else None
    return curve


def curve_of(fp32: list[float | None], recipe: list[float | None]) -> Curve | None:
    length = min(len(fp32), len(recipe))
    if not length:
        return None
    finite = [[loss for loss in curve[:length] if loss is not None] for curve in (fp32, recipe)]
    if any(len(curve) < length for curve in finite):
        return Curve(length, fp32, recipe, None, False)
    width = max(1, length // 10)
    ours, theirs = (
        [fmean(curve[start : start + width]) for start in range(0, length - width + 1, width)] for curve in finite
    )
    # A flat curve has no range to speak of, and is judged against its level.
    span = max(max(ours) - min(ours), 0.1 * abs(fmean(ours)), 1e-12)
    gap = max(abs(first - second) for first, second in zip(ours, theirs, strict=True)) / span
    return Curve(length, fp32, recipe, gap, gap <= _LARGEST_CURVE_GAP)
