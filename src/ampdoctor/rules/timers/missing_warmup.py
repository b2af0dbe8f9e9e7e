"""The script times a precision's first, cold steps.

The first steps in a dtype load kernels, build plans and allocate memory. A script that warms up fp32 alone charges
all of that to half precision.

**Evidence.** A span of the script's own stopwatch holds the first step of a precision, those steps took longer than
steady ones by over 10% of the span, and no later span times the same thing again. Live runs only.

**Remedy.** Run a few untimed steps in each precision, then synchronise and start the clock.

**False alarms.** None is known when the span is meant as a benchmark. A clock around every single step is not
judged, since the script may well drop its first values. Nor is a progress log: a clock that is started before a loop
and read inside it, or one that is started again in the same precision, as for each epoch.
"""

from ampdoctor.record.script import Phase
from ampdoctor.rules.evidence import Claim, Evidence
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms

_SMALLEST_SHARE = 0.1


def check(evidence: Evidence) -> Claim | None:
    script = evidence.script
    if script is None:
        return None
    found = []
    for watch in script.stopwatches:
        if (
            watch.repeated_warm
            or watch.first_ms is None
            or watch.cold_steps_ms is None
            or watch.phase >= len(script.phases)
        ):
            continue
        name = _variant_name(script.phases[watch.phase], script.phases[0])
        variant = evidence.variants.get(name)
        if variant is None or variant.step_ms is None:
            continue
        excess = watch.cold_steps_ms - watch.cold_steps * variant.step_ms
        if excess > _SMALLEST_SHARE * watch.first_ms:
            found.append((name == evidence.dtype, excess, name, watch.first_ms, variant.step_ms, watch))
    if not found:
        return None
    _, excess, name, shown_ms, step_ms, watch = max(found, key=lambda entry: entry[:2])
    return RULE.claim(
        excess / max(1.0, watch.steps),
        f"Your timer includes the first, cold {name} steps: it shows {ms(shown_ms)} for {watch.steps:.0f} steps, "
        f"which take {ms(watch.steps * step_ms)} once warm.",
        f"Run a few untimed steps in {name} before you start the clock, as in every precision that you compare.",
        where=[watch.start, watch.stop],
        evidence=[f"{ms(excess)} of that figure is one-off start-up work. A warm {name} step takes {ms(step_ms)}."],
        wrong=True,
    )


def _variant_name(phase: Phase, first: Phase) -> str:
    if phase.half or phase.tf32 == first.tf32:
        return phase.half or "fp32"
    return "tf32" if phase.tf32[0] else "ieee"


RULE = Rule(
    "missing-warmup",
    __doc__,
    check,
    before="""\
start = time.time()
for _ in range(100):
    step()
""",
    after="""\
for _ in range(10):
    step()
torch.cuda.synchronize()
start = time.time()
for _ in range(100):
    step()
""",
    headline="Your own timing is wrong: it includes cold steps.",
    about_timers=True,
)
