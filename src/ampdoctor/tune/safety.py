"""Decides whether a setting keeps the numbers: a check of a few steps, and a longer comparison of the loss."""

from itertools import product
from statistics import fmean, median_high

from ampdoctor.measure.arms import Arm
from ampdoctor.measure.bench import Bench, Interrupted
from ampdoctor.measure.launch import Ended, Message
from ampdoctor.record.results import Check, Curve
from ampdoctor.record.setting import Setting
from ampdoctor.remedies import catalog

_CHECKED_STEPS = 3
_MANTISSA_BITS = {"bf16": 7, "fp16": 10, "tf32": 10, "fp32": 10, "ieee": 23}
# Each bound is the larger of so many unit roundoffs, and so many times the error that rounding alone causes.
_ROUNDOFFS = {"outputs": 8, "loss": 8, "gradients": 16}
_TIMES_ROUNDING = 6
# Another order of summation moves fp32 results by this much.
_SMALLEST_BOUND = 1e-4
_LARGEST_CURVE_GAP = 0.1


def mantissa_bits(setting: Setting, scripts_half: str | None, on_gpu: bool) -> int:
    """Plain fp32 on a GPU keeps the script's TF32 flags, and so gets TF32's bounds."""
    precision = scripts_half or "fp32" if setting.precision == "as-written" else setting.precision
    bits = 23 if precision == "fp32" and not on_gpu else _MANTISSA_BITS[precision]
    return min([bits, *(catalog()[use.name].mantissa_bits for use in setting.remedies)])


def check_numbers(bench: Bench, arm: Arm, bits: int) -> Check:
    if not arm.finite:
        return Check(False, reason="its outputs are not finite")
    replies = bench.ask(arm, {"do": "check", "steps": _CHECKED_STEPS, "mantissa_bits": bits}, _CHECKED_STEPS)
    if replies is None:
        return Check(False, reason=f"the check did not finish: {arm.error or 'the script ended'}")
    return judge_numbers(replies[0], bits)


def judge_numbers(reply: Message, bits: int) -> Check:
    if reply["updated"] is False:
        return Check(False, reason="the optimizer no longer changes the weights")
    comparisons = reply["comparisons"]
    if mismatch := next((each["mismatch"] for each in comparisons if "mismatch" in each), None):
        return Check(False, reason=mismatch)
    errors: dict[str, tuple[float, float]] = {}  # of the model that is nearest to its bound
    for name, model in product(_ROUNDOFFS, dict.fromkeys(each.get("model") for each in comparisons)):
        steps = [each for each in comparisons if each.get("model") == model and name in each]
        if not steps:
            continue
        rounding = max(each.get("rounding", {}).get(name) or 0.0 for each in steps)
        bound = max(_SMALLEST_BOUND, _ROUNDOFFS[name] * 2.0 ** -(bits + 1), _TIMES_ROUNDING * rounding)
        plural = "losses" if name == "loss" else name
        if any(each[name] is None for each in steps):
            return Check(False, {name: (None, bound)}, f"its {plural} are not finite")
        # A unit that sits on its kink can flip a whole gradient in a single step, and leave the outputs alone.
        error = (median_high if name == "gradients" else max)([each[name] for each in steps])
        if name == "gradients" and median_high([each["vanished"] for each in steps]):
            return Check(False, reason="its gradients vanish")
        if error > bound:
            reason = f"its {plural} differ from fp32's by {error:.1e}, over the bound of {bound:.1e}"
            return Check(False, {name: (error, bound)}, reason)
        errors[name] = max(errors.get(name, (error, bound)), (error, bound), key=lambda pair: pair[0] / pair[1])
    if not errors:
        why = reply["unchecked"] or "no model output reached the loss"
        return Check(False, reason=f"it could not be compared with fp32: {why}")
    return Check(True, dict(errors))


def compare_curves(bench: Bench, setting: Setting, steps: int) -> Curve | None:
    """Both runs start from the same seed. None for a script that has no loss."""
    steps = min(steps, (bench.session.lifetime or 1 << 60) - 1)
    fp32 = Setting("fp32", env=setting.env)
    reference = _losses(bench, Arm("fp32", fp32, alone=True), steps)
    curve = curve_of(reference, _losses(bench, Arm("the recipe", setting, alone=True), steps))
    if curve and not curve.follows and curve.largest_gap is not None:
        # Other kernels draw other dropout masks, and in some jobs that alone moves the curve.
        control = curve_of(reference, _losses(bench, Arm("fp32 again", fp32, alone=True), steps, reseed=True))
        curve.chance_gap = control.largest_gap if control else None
    return curve


def _losses(bench: Bench, arm: Arm, steps: int, reseed: bool = False) -> list[float | None]:
    session = bench.session
    losses: list[float | None] = []
    try:
        session.launch_for(arm, fresh=True, seed=0)
        for done in range(0, steps, 10):
            session.options.progress(f"Following the loss of {arm.name}, step {done} of {steps}")
            order = {"do": "losses", "steps": min(10, steps - done), "reseed": reseed and not done}
            with bench.turn_for(arm):
                losses += bench.send(arm, order, 10)[0]["losses"]
    except (Ended, Interrupted):
        session.stop()
    return losses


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
