"""The script stops a clock while work is still queued: on a GPU, or under JAX and MXNet on any device.

A call returns when its kernels are queued, not when they have run. Such a clock measures how fast Python launches,
and autocast launches more kernels than fp32, so it can look slower while being faster.

**Evidence.** Between the last model call, backward pass or update and the reading that stops the script's clock,
nothing synchronised in most steps, neither a `synchronize()` nor an `.item()` and its kind. A CUDA event at that
reading gives the true figure.
Live runs only; the `time` module's clocks are seen, and `datetime.now()` is not.

**Remedy.** `torch.cuda.synchronize()` before each reading; `jax.block_until_ready()`; `mx.nd.waitall()`.

**False alarms.** A long loop that logs the time from one step to the next is right on average, and is left alone.
"""

from ampdoctor.record.script import Stopwatch
from ampdoctor.rules.evidence import LISTED_SHARE, Claim, Evidence
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms

_QUEUE_LENGTH = 1024
# With this many queues' worth of launches, what one queue holds no longer matters.
_MANY_QUEUES = 20
_SEVERAL_STEPS = 1.5


def check(evidence: Evidence) -> Claim | None:
    script = evidence.script
    if script is None:
        return None
    launches = script.steps_seen * sum(operator.launches for operator in evidence.profile.operators)
    launches *= evidence.words.has_bounded_queue
    watches = [watch for watch in script.stopwatches if watch.unsynced and not _evens_out(watch, launches)]
    if not watches:
        return None
    watch = max(watches, key=lambda watch: watch.true_ms / max(watch.shown_ms, 1e-9))
    error = max(0.0, watch.true_ms - watch.shown_ms)
    is_off = error > LISTED_SHARE * watch.true_ms
    if not (is_off or evidence.profile.on_gpu):
        return None
    work = "the GPU" if evidence.profile.on_gpu else "queued work"
    summary = (
        f"Your clock stops without waiting for {work}. In the first steps it shows {ms(watch.shown_ms)}, and the "
        f"true figure is {ms(watch.true_ms)}."
    )
    facts = (
        [] if is_off else ["The two agree only because the GPU keeps up with the host. With more work they will not."]
    )
    return RULE.claim(
        error / max(1.0, watch.steps),
        summary,
        evidence.words.synchronize,
        where=[watch.stop, watch.start],
        evidence=facts,
        wrong=is_off,
    )


def _evens_out(watch: Stopwatch, launches: float) -> bool:
    """A span of many steps, or a chain of spans, is off by no more than the launch queue holds."""
    if watch.back_to_back and launches > _MANY_QUEUES * _QUEUE_LENGTH:
        return True
    return (watch.back_to_back or watch.steps > _SEVERAL_STEPS) and watch.true_ms < (1 + LISTED_SHARE) * watch.shown_ms


RULE = Rule(
    "missing-sync",
    __doc__,
    check,
    before="""\
y = model(x)
seconds = time.time() - start
""",
    after="""\
y = model(x)
torch.cuda.synchronize()
seconds = time.time() - start
""",
    headline="Your own timing is wrong: it does not wait for the work to finish.",
    about_timers=True,
)
