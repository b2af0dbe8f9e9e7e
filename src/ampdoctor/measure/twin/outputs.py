"""How far the outputs of two runs are apart, for a job that does not train."""

import math
from collections.abc import Iterator
from statistics import fmean

from ampdoctor.measure.twin.differences import distance, norm, ratio, relative
from ampdoctor.measure.twin.runs import TwinRun
from ampdoctor.probe.wire import MASKED, Answer, TwinStep, Vector

_Steps = list[tuple[TwinStep, TwinStep]]
_Slots = dict[int, tuple[Vector, Vector]]


def output_error(reference: TwinRun, other: TwinRun, steps: int) -> float | None:
    """That of the output which is furthest off. None if there is none."""
    if has_other_sizes(reference, other, steps):
        return math.inf
    pairs = _paired(reference, other, steps)
    values: _Slots = {}
    labels: _Slots = {}
    scores: _Slots = {}
    for ours, theirs in pairs:
        _add(values, ours.outputs, theirs.outputs)
        _add(labels, ours.labels, theirs.labels)
    for first, second in _answers(pairs):
        # Once a near tie has gone the other way, the two runs continue different texts.
        shared = next((at for at, (a, b) in enumerate(zip(first.read, second.read, strict=False)) if a != b), None)
        _add(scores, first.scores[:shared], second.scores[:shared])
    errors = [
        *(_against_spread(*pair) for pair in values.values()),
        *(_as_one_hot(*pair) for pair in labels.values()),
        *(relative(*pair) for pair in scores.values()),
    ]
    return max((error for error in errors if error is not None), default=None)


def has_other_sizes(reference: TwinRun, other: TwinRun, steps: int) -> bool:
    return any(_sizes(ours) != _sizes(theirs) for ours, theirs in _paired(reference, other, steps))


def steps_on_same_tokens(reference: TwinRun, other: TwinRun, steps: int) -> int:
    """A script's own decoding loop feeds the model its choices. The first step's inputs are known to agree."""
    pairs = enumerate(_paired(reference, other, steps))
    return next((at for at, (ours, theirs) in pairs if at and ours.read != theirs.read), steps)


def other_answers(reference: TwinRun, other: TwinRun, steps: int) -> tuple[int, int] | None:
    """How many generated texts differ, and of how many. A batch is padded to its longest, which is no difference."""
    differ = [
        any(a != b for a, b in zip(*texts, strict=False))
        for first, second in _answers(_paired(reference, other, steps))
        for texts in zip(first.texts, second.texts, strict=False)
    ]
    return (sum(differ), len(differ)) if differ else None


def _paired(reference: TwinRun, other: TwinRun, steps: int) -> _Steps:
    return list(zip(reference.ranks[0].steps[:steps], other.ranks[0].steps, strict=False))


def _answers(pairs: _Steps) -> Iterator[tuple[Answer, Answer]]:
    for ours, theirs in pairs:
        yield from zip(ours.answers, theirs.answers, strict=False)


def _sizes(step: TwinStep) -> tuple[object, ...]:
    return step.sizes, list(map(len, step.outputs)), list(map(len, step.labels)), len(step.answers)


def _add(slots: _Slots, ours: list[Vector], theirs: list[Vector]) -> None:
    for slot, vectors in enumerate(zip(ours, theirs, strict=False)):
        for known, vector in zip(slots.setdefault(slot, ([], [])), vectors, strict=True):
            known.extend(vector)


def _against_spread(ours: Vector, theirs: Vector) -> float | None:
    """An offset says nothing of how well predictions are told apart."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a is not None and a > MASKED]
    if not pairs:
        return None
    values = [value for value, _ in pairs]
    mean = fmean(values)
    spread, size = norm(value - mean for value in values), norm(values)
    return ratio(distance([*values], [value for _, value in pairs]), spread if spread > 1e-6 * size else size)


def _as_one_hot(ours: Vector, theirs: Vector) -> float:
    """Class 6 is no nearer to class 5 than any other is."""
    return math.sqrt(2 * fmean(a != b for a, b in zip(ours, theirs, strict=True)))
