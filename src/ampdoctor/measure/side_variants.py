"""Times the precisions that the verdict does not rest on, without letting one of them hold up the report."""

from dataclasses import replace

from ampdoctor.measure.timer import Timer
from ampdoctor.measure.variants import Variants

# An emulated dtype can take minutes for a step. One gets these seconds, and so many of the others' warm-ups and steps.
_PATIENCE_S, _WARM_UPS, _STEPS = 10.0, 3, 8


def with_side_variants(timer: Timer, variants: Variants, seconds: float) -> Variants:
    warm_up_s = max((each.warm_up_ms or 0) / 1000 for each in variants.distinct())
    step_s = max(each.step_s or 0 for each in variants.distinct())
    strict = variants["ieee"]
    # Nothing is ever advised from this one, and it would autotune or compile as long as the others did.
    if warm_up_s + step_s > seconds and not (strict.blocks or strict.error):
        variants = variants.updated([replace(strict, error="not timed, since warming up takes long")])
    patience_s = _PATIENCE_S + _WARM_UPS * warm_up_s + _STEPS * step_s
    minor = [replace(each, patience_s=patience_s) for each in variants.distinct() if not (each.blocks or each.error)]
    if not minor:
        return variants
    fp32 = [variants["fp32"]] if variants["fp32"].ran else []
    beside = [each for each in fp32 if any(timer.pool.can_share(each, other) for other in minor)]
    timed = timer.compare([*beside, *minor], (fp32 or minor)[0], seconds, minor)
    return variants.updated(replace(each, patience_s=None) for each in timed.timings)
