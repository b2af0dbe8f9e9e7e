"""How much of the device's peak rate a recipe reaches, and where the rest of its step goes."""

from ampdoctor.diagnosis.rates import rates_for
from ampdoctor.hardware.devices import Rates, supports
from ampdoctor.measure.profiles import fitted, profile_ranks
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.record.profile import Profile
from ampdoctor.record.results import Usage
from ampdoctor.record.run import Record
from ampdoctor.traces.operators import flops

# Of the matmuls' and convolutions' time. With more than this lacking shapes, their arithmetic is not known.
_MOST_UNCOUNTED = 0.05


def measure_usage(record: Record, recipe: Timing, timer: Timer) -> Usage | None:
    """None where the device's rates are not known. The arithmetic is counted in the diagnosis: graphs hide it."""
    environment, counted = record.environment, record.main_profile()
    rates = rates_for(environment.device, environment) if environment else None
    if environment is None or rates is None or counted is None:
        return None
    has_half = any(supports(environment.device, dtype) for dtype in ("bf16", "fp16"))
    usage = usage_of(counted, recipe.step_ms, rates, has_half)
    if usage is not None:
        profiles, _ = profile_ranks(timer, recipe, timer.on_gpu, briefly=True)
        usage.ledger = fitted(profiles[0], recipe, 0).ledger if profiles else {}
    return usage


def usage_of(counted: Profile, step_ms: float, rates: Rates, has_half: bool) -> Usage | None:
    products = [operator for operator in counted.operators if operator.kind in ("matmul", "convolution")]
    uncounted_ms = sum(operator.ms for operator in products if flops(operator) is None)
    if not products or uncounted_ms > _MOST_UNCOUNTED * sum(operator.ms for operator in products):
        return None
    reached = sum(flops(operator) or 0.0 for operator in products) / step_ms / 1e9
    return Usage(reached, rates.half if has_half else rates.fp32, "half precision" if has_half else "fp32")
