"""Intervals and verdicts. Every result is a ratio of mean step times, with its error on a log scale."""

import math
import threading
from collections.abc import Sequence
from itertools import pairwise
from statistics import covariance, fmean, variance

from msgspec.structs import replace

from ampdoctor.record.results import Block, Comparison, Verdict

# Smaller differences are not worth a change to a script.
SMALLEST_EFFECT = 0.03
# A smaller estimate is no difference if its interval stays within this. With one bound, 2.9% could never be decided.
_LARGEST_TIE = 0.05
# A large ratio is known well enough once its interval reaches no further than this.
WIDEST_REACH = 0.15
# The workers' pace is what the gain of more workers is measured from.
_WIDEST_PACED_REACH = 0.08
_CONFIDENCE = 0.95
# The stopping rule looks after every round, so a verdict needs more than the interval that is shown.
_VERDICT_CONFIDENCE = 0.995
# An interval that lies wholly beyond this ratio needs no such care.
_PLAIN_RATIO = 1.25
# No hiccup of a machine slows every block this much, for this long in all.
_FAR_RATIO, _FAR_FOR_MS = 4.0, 1000.0
# Two processes of one script differ by about this much, which the blocks inside either cannot show.
_BETWEEN_PROCESSES = 0.02
# A shared host's speed can change this much between one start of a script and a later one.
_DRIFT_RATIO = 1.5
# A machine's speed wanders, so neighbouring blocks are not independent. Without pairing, they are pooled.
_MOST_POOLS = 8
_PACED_BLOCKS = 3
_PAIRS_TO_EVEN_OUT = 10


def mean_ms(blocks: Sequence[Block]) -> float:
    """A median would hide the slow steps on which plans are rebuilt. Blocks weigh the same, as they do in a ratio."""
    return fmean(block.step_ms for block in blocks)


def interval_ms(blocks: Sequence[Block]) -> tuple[float, float] | None:
    if len(blocks) < 2:
        return None
    spread, freedom = _variance_of_mean(blocks)
    reach = _quantile(freedom, _CONFIDENCE) * math.sqrt(spread)
    return mean_ms(blocks) / math.exp(reach), mean_ms(blocks) * math.exp(reach)


def compare(reference: Sequence[Block], other: Sequence[Block], paired: bool = True) -> Comparison:
    """The speed-up of `other` over `reference`. Blocks of one round are paired, which cancels drift."""
    comparison = _by_interval(reference, other, paired)
    if comparison.verdict == "undecided" and is_far_slower(other, reference):
        comparison.verdict = "slower"
    elif comparison.verdict == "undecided" and is_far_slower(reference, other):
        comparison.verdict = "faster"
    elif comparison.verdict == "undecided" and _have_one_pace(reference, other, comparison):
        comparison.verdict = "same"
    return comparison


def _have_one_pace(reference: Sequence[Block], other: Sequence[Block], comparison: Comparison) -> bool:
    """Where the same workers set the pace of both, what differs is their own unevenness."""
    low, high = comparison.interval or (math.inf, math.inf)
    launches = {block.launch for block in (*reference, *other)}
    is_one_loader = min(len(reference), len(other)) >= _PACED_BLOCKS and len(launches) == 1
    return is_one_loader and low <= 1 <= high and (_keeps_up(reference, other) or _keeps_up(other, reference))


def _keeps_up(blocks: Sequence[Block], waiting: Sequence[Block]) -> bool:
    """Whether their own work fits into the pace that workers set for all of `waiting`."""
    working_ms = fmean(block.step_ms - block.loader_ms for block in blocks)
    return all(block.paced for block in waiting) and working_ms <= (1 + _LARGEST_TIE) * mean_ms(waiting)


def is_far_slower(blocks: Sequence[Block], reference: Sequence[Block]) -> bool:
    """By so much, and for so long, that no interval is needed."""
    if len(reference) < 3 or sum(block.steps * block.step_ms for block in blocks) < _FAR_FOR_MS:
        return False
    # One hiccup among the reference's blocks must not leave that open.
    bar_ms = _FAR_RATIO * max(mean_ms(reference), max(block.step_ms for block in reference) / 2)
    return min(block.step_ms for block in blocks) > bar_ms


def _by_interval(reference: Sequence[Block], other: Sequence[Block], paired: bool) -> Comparison:
    pairs = _pairs(*with_even_loading(reference, other))
    if paired and len(pairs) >= max(2, min(len(reference), len(other)) / 2):
        # A ratio of means, with the delta method's error. A mean of ratios would discount rare slow steps.
        ours, theirs = (mean_ms(list(side)) for side in zip(*pairs, strict=True))
        residuals = [first.step_ms / ours - second.step_ms / theirs for first, second in pairs]
        centre, error, freedom = math.log(ours / theirs), math.sqrt(variance(residuals) / len(pairs)), len(pairs) - 1.0
    elif min(len(reference), len(other)) >= 2:
        centre = math.log(mean_ms(reference) / mean_ms(other))
        error, freedom = _unpaired_error(reference, other)
    else:
        return Comparison("undecided", mean_ms(reference) / mean_ms(other), None)
    reach = _quantile(freedom, _CONFIDENCE) * error
    interval = (math.exp(centre - reach), math.exp(centre + reach))
    return Comparison(
        _verdict(centre, reach, _quantile(freedom, _VERDICT_CONFIDENCE) * error), math.exp(centre), interval
    )


def _pairs(reference: Sequence[Block], other: Sequence[Block]) -> list[tuple[Block, Block]]:
    by_round = {(block.launch, block.round): block for block in reference}
    return [(by_round[key], block) for block in other if (key := (block.launch, block.round)) in by_round]


def with_even_loading(reference: Sequence[Block], other: Sequence[Block]) -> list[tuple[Block, ...]]:
    """A loader without workers has hiccups in any setting, so the two blocks of a round get half of each.

    A regression tells how much of a hiccup shows in the step, since queued kernels hide some.
    """
    pairs, evened = [pair for pair in _pairs(reference, other) if all(each.loads_itself for each in pair)], {}
    if len(pairs) >= _PAIRS_TO_EVEN_OUT:
        hiccups = [first.loader_ms - second.loader_ms for first, second in pairs]
        gaps = [first.step_ms - second.step_ms for first, second in pairs]
        shown = max(0.0, min(1.0, covariance(hiccups, gaps) / (variance(hiccups) or math.inf)))
        for pair in pairs:
            loader_ms = fmean(block.loader_ms for block in pair)
            for block in pair:
                more_ms = shown * (loader_ms - block.loader_ms)
                steady_ms = block.steady_ms and block.steady_ms + more_ms
                evened[id(block)] = replace(
                    block, step_ms=block.step_ms + more_ms, steady_ms=steady_ms, loader_ms=loader_ms
                )
    return [tuple(evened.get(id(block), block) for block in blocks) for blocks in (reference, other)]


def is_settled(comparison: Comparison, widest: float = WIDEST_REACH) -> bool:
    """Whether more rounds would change neither the verdict nor the digits that matter. At infinity, none do."""
    if comparison.interval is None or comparison.verdict == "undecided":
        return False
    if widest == math.inf:
        return True
    reach = math.log(comparison.interval[1] / comparison.speedup)
    size = abs(math.log(comparison.speedup))
    if comparison.verdict == "same":
        # A wider interval than a tie allows is that of the workers' own unevenness.
        is_paced = size + reach >= math.log1p(_LARGEST_TIE)
        return reach <= _WIDEST_PACED_REACH if is_paced else size + reach < math.log1p(SMALLEST_EFFECT)
    return reach <= max(SMALLEST_EFFECT, min(widest, size / 4))


def is_promising(comparison: Comparison) -> bool:
    """It looks faster, and is not yet shown to be."""
    return comparison.verdict == "undecided" and comparison.speedup > 1 + 2 * SMALLEST_EFFECT


def may_be_drift(comparison: Comparison) -> bool:
    """For blocks that were timed apart: a gain in doubt, or one that the host's wandering could fake."""
    return is_promising(comparison) or (comparison.verdict == "faster" and comparison.speedup < _DRIFT_RATIO)


def _variance_of_mean(blocks: Sequence[Block]) -> tuple[float, int]:
    """On the log scale, with its degrees of freedom."""
    pools = min(_MOST_POOLS, len(blocks))
    edges = [number * len(blocks) // pools for number in range(pools + 1)]
    return variance([math.log(mean_ms(blocks[start:end])) for start, end in pairwise(edges)]) / pools, pools - 1


def _unpaired_error(first: Sequence[Block], second: Sequence[Block]) -> tuple[float, float]:
    """Welch's, with a further term for blocks from different processes."""
    terms = [_variance_of_mean(first), _variance_of_mean(second)]
    total = sum(term for term, _ in terms) + _BETWEEN_PROCESSES**2
    return math.sqrt(total), min(200.0, total**2 / max(1e-18, sum(term**2 / freedom for term, freedom in terms)))


def _verdict(centre: float, reach: float, strict_reach: float) -> Verdict:
    smallest = math.log1p(SMALLEST_EFFECT)
    if abs(centre) > max(smallest, min(strict_reach, reach + math.log(_PLAIN_RATIO))):
        return "faster" if centre > 0 else "slower"
    return "same" if abs(centre) <= smallest and abs(centre) + reach < math.log1p(_LARGEST_TIE) else "undecided"


def load_meanwhile() -> None:
    """SciPy takes a moment to import, which is free while the script starts."""
    threading.Thread(target=_quantile, args=(1, _CONFIDENCE)).start()


def _quantile(freedom: float, confidence: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + confidence) / 2))
