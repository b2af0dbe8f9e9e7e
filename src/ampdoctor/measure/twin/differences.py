"""How far two runs are apart. Every figure is relative to the reference."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from statistics import fmean

from ampdoctor.measure.twin.runs import TwinRun
from ampdoctor.probe.wire import Movement, Vector

_WINDOWS, _SHORTEST_WINDOW = 10, 5
# A loss that has all but vanished is judged against this share of the range that it fell through.
_FLOOR_OF_RANGE = 0.02
_SAME_ON_ALL_RANKS = 1e-6


def norm(values: Iterable[float | None]) -> float:
    return math.hypot(*(math.inf if value is None else value for value in values))


def distance(reference: Vector, other: Vector) -> float:
    if len(reference) != len(other):
        return math.inf
    pairs = [pair for pair in zip(reference, other, strict=True) if pair[0] is not None]
    return norm(None if theirs is None or ours is None else theirs - ours for ours, theirs in pairs)


def ratio(error: float, size: float) -> float:
    return 0.0 if error == 0 else error / size if 0 < size < math.inf else math.inf


def relative(reference: Vector, other: Vector) -> float:
    return ratio(distance(reference, other), norm(filter(None, reference)))


def first_other_step(reference: TwinRun, other: TwinRun, field: str, steps: int, tolerance: float) -> int | None:
    """The first step, from 1, in which some rank's `batches` or `inputs` differ."""
    for number in range(steps):
        for ours, theirs in zip(reference.ranks, other.ranks, strict=True):
            if field == "inputs" and theirs.steps[number].hides_inputs:
                continue
            first, second = (getattr(rank.steps[number], field) for rank in (ours, theirs))
            if len(first) != len(second) or any(
                relative(*pair) > tolerance for pair in zip(first, second, strict=True)
            ):
                return number + 1
    return None


def movements(run: TwinRun, learns: bool, reference: TwinRun) -> dict[str, Vector]:
    """Those of all ranks, end to end. Gradients count only where the reference moved no weight either."""
    by_gradient = any(tensor.is_gradient for tensor in reference.ranks[0].tensors.values())

    def moved(tensor: Movement) -> Vector:
        return [0.0] * len(tensor.moved) if tensor.is_gradient and not by_gradient else tensor.moved

    names = [name for name, tensor in run.ranks[0].tensors.items() if tensor.learns == learns]
    empty = Movement([], learns, "")
    return {name: [value for rank in run.ranks for value in moved(rank.tensors.get(name, empty))] for name in names}


def of_gradients(run: TwinRun) -> TwinRun:
    """With each tensor's gradients in place of its movement."""
    ranks = [
        replace(rank, tensors={name: replace(each, moved=each.gradients) for name, each in rank.tensors.items()})
        for rank in run.ranks
    ]
    return replace(run, ranks=ranks)


def joined(vectors: dict[str, Vector], names: Collection[str]) -> Vector:
    return [value for name in names for value in vectors[name]]


def parted_ranks(reference: TwinRun, other: TwinRun) -> str | None:
    """A tensor that all ranks share in the reference, and not in the other run."""

    def is_shared(run: TwinRun, name: str) -> bool:
        moved = [rank.tensors[name].moved for rank in run.ranks if name in rank.tensors]
        return all(relative(moved[0], each) <= _SAME_ON_ALL_RANKS for each in moved[1:])

    learning = (name for name, tensor in reference.ranks[0].tensors.items() if tensor.learns)
    return next((name for name in learning if is_shared(reference, name) and not is_shared(other, name)), None)


def smoothed(losses: Vector, length: int) -> list[float]:
    width = min(length, max(_SHORTEST_WINDOW, length // _WINDOWS))
    windows = (losses[start : start + width] for start in range(0, length - width + 1, width))
    return [fmean(math.inf if loss is None else loss for loss in window) for window in windows]


def curve_gap(reference: Vector, other: Vector) -> float:
    """The root mean square of the smoothed curves' gap, each against the loss at that time."""
    length = min(len(reference), len(other))
    pairs = zip(smoothed(reference, length), smoothed(other, length), strict=True)
    finite = [(ours, theirs) for ours, theirs in pairs if ours < math.inf]
    if not finite:
        return math.inf
    levels = [ours for ours, _ in finite]
    floor = _FLOOR_OF_RANGE * (max(levels) - min(levels))
    return norm(ratio(abs(theirs - ours), max(ours, floor)) for ours, theirs in finite) / math.sqrt(len(finite))


def size_of_movement(reference: TwinRun, other: TwinRun) -> float | None:
    ours, theirs = movements(reference, True, reference), movements(other, True, reference)
    names = [name for name in ours if name in theirs]
    size = ratio(norm(joined(theirs, names)), norm(joined(ours, names)))
    return size if names and size < math.inf else None
