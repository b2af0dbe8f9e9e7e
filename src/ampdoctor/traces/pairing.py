"""Pairs the operators of two profiles by module and shape."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ampdoctor.record.profile import HALF, Operator, Profile
from ampdoctor.traces.operators import convolution_shapes, covers_whole_input, matmul_sizes

# Each dtype may pick another implementation of these, with other names and arguments.
_PAIRED_BY_KIND = ("attention", "rnn", "norm")
# A size is padded to a multiple of 64, or by up to a quarter where each of its heads is. One this round needs neither.
_ALIGNED, _MOST_PADDING, _ROUND = 64, 1.25, 256


@dataclass
class Pair:
    baseline: list[Operator]
    half: list[Operator]

    @property
    def baseline_ms(self) -> float:
        return sum(operator.ms for operator in self.baseline)

    @property
    def half_ms(self) -> float:
        return sum(operator.ms for operator in self.half)


def _family(operator: Operator) -> Hashable:
    if operator.kind in _PAIRED_BY_KIND or (operator.kernels and operator.name in operator.kernels):
        return operator.kind, operator.backward
    return operator.name, operator.kind, operator.backward


def _shaped(operator: Operator) -> Hashable:
    shapes = operator.shapes[:1] if operator.kind in _PAIRED_BY_KIND else operator.shapes
    return _family(operator), matmul_sizes(operator) or tuple(map(tuple, shapes))


def _placed(operator: Operator) -> Hashable:
    return _shaped(operator), operator.module


def pair_operators(baseline: Profile, half: Profile) -> list[Pair]:
    """Every operator is in exactly one pair, and one side of a pair may be empty."""
    pairs = []
    left, right = baseline.operators, half.operators
    is_merged = any(operator.is_merged for operator in (*left, *right))
    keys: list[Callable[[Operator], Hashable]] = [_shaped, _family] if is_merged else [_placed, _shaped, _family]
    for key in keys:
        groups: dict[Hashable, Pair] = defaultdict(lambda: Pair([], []))
        for operator in left:
            groups[key(operator)].baseline.append(operator)
        for operator in right:
            groups[key(operator)].half.append(operator)
        left, right = [], []
        for pair in groups.values():
            if key is _family or (pair.baseline and pair.half):
                pairs.append(pair)
            else:
                left += pair.baseline
                right += pair.half
    return pairs


def counterpart_ms(other: Profile, profile: Profile) -> dict[int, float]:
    """By the id of each operator in `profile`: what the same calls take in `other`, where their shapes agree."""
    found = {}
    for pair in pair_operators(other, profile):
        if pair.baseline and pair.half_ms and _is_counterpart(pair.baseline[0], pair.half[0]):
            ratio = pair.baseline_ms / pair.half_ms
            if pair.half[0].shapes and pair.half[0].kind not in _PAIRED_BY_KIND:
                ratio *= sum(op.calls for op in pair.half) / sum(op.calls for op in pair.baseline)
            found.update({id(operator): operator.ms * ratio for operator in pair.half})
    return found


def _is_counterpart(other: Operator, operator: Operator) -> bool:
    """One that stayed in the same half type says nothing about any other dtype."""
    return _shaped(other) == _shaped(operator) and not (other.dtype in HALF and other.dtype == operator.dtype)


def is_same_work(first: Profile, second: Profile, exactly: bool = False) -> bool:
    """False only where the profiles clearly hold different models or, with `exactly`, different input sizes."""
    kinds = [
        {op.kind for op in profile.operators if op.ms > 0.1 * profile.busy_ms and not covers_whole_input(op)}
        for profile in (first, second)
    ]
    present = [{op.kind for op in profile.operators} for profile in (first, second)]
    if "operators" not in first.missing + second.missing and any(
        "convolution" in ours and "convolution" not in theirs
        for ours, theirs in zip(kinds, reversed(present), strict=True)
    ):
        return False
    left, right = _layers(first, exactly), _layers(second, exactly)
    if left and right:
        fewer, more = sorted((left, right), key=len)
        alike = [
            ours for ours in fewer if ours in more or (not exactly and any(_is_padded(ours, each) for each in more))
        ]
        return len(alike) >= 0.5 * len(fewer)
    return True


def _is_padded(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether one layer is the other with some sizes rounded up."""
    pairs = [sorted(pair) for pair in zip(first, second, strict=False) if pair[0] != pair[1]]
    return len(first) == len(second) and all(
        small % _ROUND and not large % 8 and large <= max(_MOST_PADDING * small, small + -small % _ALIGNED)
        for small, large in pairs
    )


def _layers(profile: Profile, with_inputs: bool) -> set[tuple[int, ...]]:
    """The weight shapes of the forward pass. Batch size and sequence length may vary between steps."""
    layers: set[tuple[int, ...]] = set()
    for operator in profile.operators:
        if operator.backward or (covers_whole_input(operator) and not with_inputs):
            continue
        if (sizes := matmul_sizes(operator)) and sizes[0] == 1:
            layers.add(sizes if with_inputs else sizes[2:])
        elif shapes := convolution_shapes(operator):
            layers.add((*shapes[1], *(shapes[0] if with_inputs else ())))
    return layers
