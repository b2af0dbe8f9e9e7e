"""Decides whether two runs agree. Every bound has a cap, and what only a larger one would pass is not checked."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ampdoctor.measure.twin import differences
from ampdoctor.measure.twin.differences import joined, norm, of_gradients, ratio, relative
from ampdoctor.measure.twin.outputs import has_other_sizes, other_answers, output_error, steps_on_same_tokens
from ampdoctor.measure.twin.runs import TwinRun
from ampdoctor.probe.wire import Movement, Vector
from ampdoctor.record.numbers import CURVE, GRADIENTS, LOSSES, OUTPUTS, STATE, UPDATES, Check

Control = Callable[[], TwinRun | None]  # the reference with its first weights nudged, made only when needed


@dataclass(frozen=True)
class Bounds:
    losses: float
    movement: float  # of the weights together, and of the other state together
    outputs: float
    each_tensor: float | None
    cap: float  # how far a control run may raise them
    nudge: float  # the size of the rounding that the control stands for
    lost: float = 0.25  # a tensor must move at least this share as far as the reference's
    breaks_ties: bool = False  # its rounding often picks another token, or another detection, where scores are close


# For a change that is exact in real arithmetic.
TIGHT = Bounds(losses=1e-4, movement=2e-3, outputs=1e-4, each_tensor=0.05, cap=0.1, nudge=2.0**-21)
# For a change of precision. An error of 0.3 is a cosine of 0.95.
LOOSE = Bounds(losses=0.05, movement=0.3, outputs=0.05, each_tensor=None, cap=0.3, nudge=2.0**-9, breaks_ties=True)
# A candidate rounds in more places than the control's weights do.
_TIMES_CONTROL = 4
# A tensor that the control moves this differently has only noise for a gradient, like a bias before a norm.
_NOISE = 0.5
# So many of a small tensor's steps may be turned around, where its gradient's error makes that at all likely.
_TURNED_BY_CHANCE, _TIMES_LIKELY = 3, 100
_SMALLEST_SIZE, _LARGEST_SIZE = 0.67, 1.5
_BATCH_TOLERANCE, _INPUT_TOLERANCE = 1e-5, 0.02
_OTHER_ANSWERS_BY_CHANCE = 0.1
_CURVE_BOUND, _CURVE_CAP, _TIMES_CHANCE = 0.1, 0.5, 3
_FLAT_CURVE, SHORTEST_CURVE = 0.02, 50
_AMPLIFIES = "this job turns any rounding into a larger difference than a bound could allow"


def first_other_batch(reference: TwinRun, other: TwinRun, steps: int) -> int | None:
    """Later inputs of the model may depend on what it has learned, and so are judged by `same_job`."""
    return differences.first_other_step(
        reference, other, "batches", steps, _BATCH_TOLERANCE
    ) or differences.first_other_step(reference, other, "inputs", 1, _INPUT_TOLERANCE)


def same_job(
    reference: TwinRun, candidate: TwinRun, steps: int, bounds: Bounds, control: Control, keeps_dtypes: bool = True
) -> Check:
    """What must be equal whatever the rounding: the data, the weights' dtypes and the ranks."""
    check = Check(True, steps=steps)
    if step := first_other_batch(reference, candidate, steps):
        return failed(check, f"its batches differ from step {step} on")
    step = differences.first_other_step(reference, candidate, "inputs", steps, _INPUT_TOLERANCE)
    if step is None:
        check.equal.append("batches")
    elif _only_drift(reference, candidate, steps, bounds) or (
        (other := control()) and differences.first_other_step(reference, other, "inputs", steps, _INPUT_TOLERANCE)
    ):
        check.not_checked["later inputs"] = "they depend on the model's own results"
    else:
        return failed(check, f"the model's inputs differ from step {step} on")
    for name, ours in reference.ranks[0].tensors.items():
        theirs = candidate.ranks[0].tensors.get(name)
        if keeps_dtypes and ours.dtype and (theirs is None or theirs.dtype != ours.dtype):
            return failed(check, f"{name} is no longer kept in {ours.dtype}")
    if any(
        ours is not None and theirs is None for ours, theirs in zip(reference.losses, candidate.losses, strict=False)
    ):
        return failed(check, "its loss is not finite")
    if len(reference.ranks) > 1:
        if parted := differences.parted_ranks(reference, candidate):
            return failed(check, f"the ranks no longer agree on {parted}")
        check.equal.append("weights on all ranks")
    return check


def _only_drift(reference: TwinRun, candidate: TwinRun, steps: int, bounds: Bounds) -> bool:
    """A recurrent state that is fed back drifts as the weights do. Other data would differ wholly."""
    has_same_tokens = steps_on_same_tokens(reference, candidate, steps) == steps
    return has_same_tokens and not differences.first_other_step(reference, candidate, "inputs", steps, bounds.movement)


def short_run(check: Check, reference: TwinRun, candidate: TwinRun, bounds: Bounds, control: Control) -> Check:
    """Adds the losses, the weights' movement, the other state and, where nothing learns, the outputs."""
    steps = check.steps
    if reference.losses:
        _judge(
            check,
            LOSSES,
            lambda run: relative(reference.losses[:steps], run.losses[:steps]),
            candidate,
            bounds.losses,
            bounds,
            control,
        )
    elif output_error(reference, reference, steps) is not None:
        _judge_outputs(check, reference, candidate, bounds, control)
    if check.passed:
        _judge_updates(check, reference, candidate, bounds, control)
    if check.passed:
        _judge_movement(check, STATE, False, reference, candidate, bounds, control)
    if check.passed and not (check.errors or check.not_checked):
        check.not_checked[OUTPUTS] = "the script has no loss, and its models return no tensor"
    return check


def training(check: Check, reference: TwinRun, candidate: TwinRun, control: Control, cap: float) -> Check:
    """Only what harms the job as a whole: the weights' movement, or where nothing learns, the outputs."""
    if not reference.losses:
        return short_run(check, reference, candidate, replace(LOOSE, cap=cap), control)
    _judge_movement(check, UPDATES, True, reference, candidate, replace(LOOSE, lost=0.0, cap=cap), control)
    return check


def loss_curve(check: Check, reference: TwinRun, candidate: TwinRun, control: Control) -> Check:
    ours, theirs = reference.losses, candidate.losses
    length = min(len(ours), len(theirs))
    if not length:
        return check
    gap, bound = differences.curve_gap(ours, theirs), _CURVE_BOUND
    if gap > bound and (other := control()) and other.losses:
        bound = max(bound, _TIMES_CHANCE * differences.curve_gap(ours, other.losses))
    levels = [level for level in differences.smoothed(ours, length) if level < math.inf]
    is_flat = not levels or max(levels) - min(levels) < _FLAT_CURVE * max(levels)
    if gap > bound:
        check.errors[CURVE] = (_finite(gap), min(bound, _CURVE_CAP))
        return failed(check, f"its loss curve differs by {gap:.0%} over {length} steps, over the bound of {bound:.0%}")
    if gap > _CURVE_CAP:
        check.not_checked[CURVE] = "two runs of the script as written differ as much"
    elif length < SHORTEST_CURVE or is_flat:
        check.not_checked[CURVE] = (
            f"the loss hardly changes in {length} steps" if is_flat else f"{length} steps are too few"
        )
    else:
        check.errors[CURVE], check.curve_steps = (gap, min(bound, _CURVE_CAP)), length
    return check


def failed(check: Check, reason: str) -> Check:
    if check.passed:
        check.passed, check.reason = False, reason
    return check


def _judge(
    check: Check,
    name: str,
    measure: Callable[[TwinRun], float],
    candidate: TwinRun,
    bound: float,
    bounds: Bounds,
    control: Control,
) -> None:
    error = measure(candidate)
    if error > bound and (other := control()):
        bound = max(bound, _TIMES_CONTROL * measure(other))
    if error > bound or error == math.inf:
        check.errors[name] = (_finite(error), min(bound, bounds.cap))
        amount = f"by {error:.2g}, over the bound of {min(bound, bounds.cap):.2g}" if error < math.inf else "wholly"
        failed(check, f"its {name} {'differs' if name == STATE else 'differ'} {amount}")
    elif error > bounds.cap:
        check.not_checked[name] = _AMPLIFIES
    else:
        check.errors[name] = (error, min(bound, bounds.cap))


def _judge_outputs(check: Check, reference: TwinRun, candidate: TwinRun, bounds: Bounds, control: Control) -> None:
    def steps_of(run: TwinRun) -> int:
        return steps_on_same_tokens(reference, run, check.steps) if bounds.breaks_ties else check.steps

    def measure(run: TwinRun) -> float:
        return output_error(reference, run, steps_of(run)) or 0.0

    if bounds.breaks_ties and has_other_sizes(reference, candidate, steps_of(candidate)):
        check.not_checked[OUTPUTS] = "the number of results differs, as where a threshold picks them"
        return
    _judge(check, OUTPUTS, measure, candidate, bounds.outputs, bounds, control)
    check.other_answers = found = other_answers(reference, candidate, check.steps)
    if found and not bounds.breaks_ties and found[0] > _OTHER_ANSWERS_BY_CHANCE * found[1]:
        failed(check, f"{found[0]} of its {found[1]} generated texts differ")


def _judge_updates(check: Check, reference: TwinRun, candidate: TwinRun, bounds: Bounds, control: Control) -> None:
    """Adam makes a full step of the smallest gradient, so rounding turns some of its steps around.

    Which ones is chance, and a control shows other ones. The gradients then decide, if they explain the updates.
    """
    instead = copy.deepcopy(check)
    _judge_movement(check, UPDATES, True, reference, candidate, bounds, control)
    if (check.passed and UPDATES in check.errors) or not _follow_their_gradients(reference, candidate, bounds):
        return
    ours, theirs = of_gradients(reference), of_gradients(candidate)
    _judge_movement(instead, GRADIENTS, True, ours, theirs, bounds, lambda: (run := control()) and of_gradients(run))
    if instead.passed and GRADIENTS in instead.errors:
        check.passed, check.reason, check.errors, check.not_checked = True, None, instead.errors, instead.not_checked


def _follow_their_gradients(reference: TwinRun, candidate: TwinRun, bounds: Bounds) -> bool:
    """Steps that are turned around keep their size. A share p of them makes a difference of about twice its root."""

    def follows(ours: Movement, theirs: Movement) -> bool:
        error = relative(ours.gradients, theirs.gradients)
        if error >= _NOISE or any(ours.moved) != any(theirs.moved):
            return error >= _NOISE  # a gradient that is only noise, or a wrong one, is judged as a gradient
        turned = error + min(_TURNED_BY_CHANCE / max(1, ours.size), _TIMES_LIKELY * error)
        return relative(ours.moved, theirs.moved) <= max(bounds.movement, 3 * math.sqrt(turned))

    pairs = [
        (tensor, theirs.tensors[name])
        for ours, theirs in zip(reference.ranks, candidate.ranks, strict=True)
        for name, tensor in ours.tensors.items()
        if tensor.learns and name in theirs.tensors
    ]
    first, second = ([value for pair in pairs for value in pair[side].moved] for side in (0, 1))
    keeps_size = abs(ratio(norm(second), norm(first)) - 1) <= max(bounds.movement, relative(first, second) / 2)
    return keeps_size and all(follows(*pair) for pair in pairs)


def _judge_movement(
    check: Check, name: str, learns: bool, reference: TwinRun, candidate: TwinRun, bounds: Bounds, control: Control
) -> None:
    ours, theirs = (differences.movements(run, learns, reference) for run in (reference, candidate))
    names = [each for each in ours if each in theirs and (any(ours[each]) or any(theirs[each]))]
    if not names:
        if learns and reference.losses:
            check.not_checked[name] = "no weight moved"
        return

    def is_off(vectors: dict[str, Vector], each: str) -> bool:
        if bounds.each_tensor is None:
            return norm(vectors[each]) < bounds.lost * norm(ours[each])
        return relative(ours[each], vectors[each]) > bounds.each_tensor

    def measure(run: TwinRun) -> float:
        vectors = differences.movements(run, learns, reference)
        return relative(joined(ours, names), joined({each: vectors.get(each, []) for each in names}, names))

    suspects = [each for each in names if is_off(theirs, each)]
    size = ratio(norm(joined(theirs, names)), norm(joined(ours, names)))
    if (suspects or measure(candidate) > bounds.movement) and (other := control()):
        nudged = differences.movements(other, learns, reference)
        noise = {each: relative(ours[each], nudged.get(each, [])) for each in names}
        suspects = [each for each in suspects if noise[each] < (bounds.each_tensor or _NOISE) / _TIMES_CONTROL]
        steady = [each for each in names if noise[each] < _NOISE or not any(ours[each])]
        if norm(joined(ours, steady)) >= norm(joined(ours, names)) / 2:
            names = steady
            size = ratio(norm(joined(theirs, names)), norm(joined(ours, names)))
    if learns and not _SMALLEST_SIZE <= size <= _LARGEST_SIZE:
        failed(
            check,
            f"its weights move {size:.2g}x as far"
            if size < math.inf
            else "its weights are not finite, or move where they should not",
        )
    elif suspects:
        failed(
            check,
            f"{suspects[0]} moves otherwise, by {relative(ours[suspects[0]], theirs[suspects[0]]):.2g} of its movement",
        )
    else:
        _judge(check, name, measure, candidate, bounds.movement, bounds, control)


def _finite(value: float) -> float | None:
    return value if value < math.inf else None
