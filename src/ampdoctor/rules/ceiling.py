"""The most that half precision alone could give a step."""

from ampdoctor.hardware.devices import Rates
from ampdoctor.record.profile import HALF, HEAVY, Profile
from ampdoctor.record.results import Ceiling, Variant
from ampdoctor.traces.ledger import INPUT
from ampdoctor.traces.operators import flops, half_bytes

_UNCHANGED = ("optimizer", "communication")
_LAUNCH_BOUND_SHARE = 0.5
_SHORTEST_MS = 1e-6  # no profiler resolves less


def ceiling_of(baseline: Profile, rates: Rates | None, is_timed: bool) -> Ceiling | None:
    """From the fp32 step: heavy operators at the device's full rate, others at half the bytes, and no casts.

    Unless the step `is_timed` without the profiler, its idle time may be the profiler's, and only the device's counts.
    """
    if rates is None or not baseline.step_ms or not baseline.busy_ms or baseline.unlisted_ms:
        return None
    best = 0.0
    for operator in baseline.operators:
        if operator.kind in HEAVY:
            arithmetic = flops(operator)
            from_rate = (rates.tf32 if operator.dtype == "tf32" and rates.tf32 else rates.fp32) / rates.half
            if arithmetic is None:
                # With no shapes, nothing says how far below its peak rate the fp32 kernel ran.
                best += operator.ms * from_rate / 2
            else:
                best += min(operator.ms, max(rates.matmul_ms(arithmetic), rates.transfer_ms(half_bytes(operator))))
        else:
            best += operator.ms if operator.kind in _UNCHANGED else operator.ms / 2
    idle = baseline.step_ms - baseline.busy_ms
    # A host that cannot keep up with fp32's kernels is no faster at launching shorter ones.
    launching = sum(operator.idle_ms for operator in baseline.operators)
    step_ms = baseline.step_ms if launching > _LAUNCH_BOUND_SHARE * baseline.step_ms else best + idle
    before = baseline.step_ms
    if not is_timed:
        waiting = baseline.ledger.get(INPUT, 0.0)
        before, step_ms = baseline.busy_ms + waiting, best + waiting
    if step_ms < _SHORTEST_MS:
        return None
    return Ceiling(before / step_ms, step_ms, baseline.time_in(*HEAVY) / before)


def is_beaten(ceiling: Ceiling, variants: list[Variant]) -> bool:
    """By a measurement, as when another program lengthened the fp32 step and that passed for waiting."""
    gains = [variant.versus_fp32 for variant in variants if variant.name in HALF]
    return any(gain and gain.verdict == "faster" and gain.speedup > ceiling.speedup for gain in gains)
