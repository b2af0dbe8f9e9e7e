"""Memory rises with every step, so the job will run out of it.

A result that is kept with its autograd graph keeps every activation of its step. The allocator then also has to
ask the driver for new memory in every step, which is slow. Under MXNet, a loop that never reads a result runs
ever further ahead of the engine, and its queue holds the arrays.

**Evidence.** Memory in use rises in nearly every timed block, at a rate that fills the device within 20,000 steps. It
also follows the size of each batch, so the rise must be over twice the largest fall in any variant. `run` then looks
for the script's variable that grows, and the line that adds to it. Live runs only.

**Remedy.** `torch.no_grad()` for inference; `.detach()` or `.item()` on what is kept in training.

**False alarms.** A buffer that fills up to a limit, such as a replay buffer. Without a kept graph, the rule fires
only if memory would be full within 2,000 steps.
"""

from statistics import median

from ampdoctor.record.profile import Cause
from ampdoctor.record.results import Trial, Variant
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.rule import Attempt, Rule
from ampdoctor.rules.wording import number

_STEPS_WITH_GRAPH, _STEPS_WITHOUT = 20_000, 2_000
# Memory rises in this share of the blocks. Without a variable to blame, it takes a few blocks to be sure.
_RISING_SHARE, _FEWEST_BLOCKS = 0.8, 3
# A cure leaves no more than this share of the growth.
_GROWTH_LEFT = 0.1


def check(evidence: Evidence) -> Claim | None:
    subject, script, device = evidence.subject, evidence.script, evidence.device
    if subject is None or script is None or device is None or not device.memory_mb or not subject.blocks:
        return None
    rising = [block.growth_mb > 0 for block in subject.blocks]
    growth = median(block.growth_mb for block in subject.blocks)
    holder = script.holders[0] if script.holders else None
    # A process's memory wanders, so on the CPU a variable has to be seen growing too.
    is_certain = holder is not None or script.queue_grows or (device.kind != "cpu" and len(rising) >= _FEWEST_BLOCKS)
    if growth <= 0 or sum(rising) < _RISING_SHARE * len(rising) or not is_certain or _only_wanders(subject, evidence):
        return None
    steps_left = device.memory_mb / growth
    if script.queue_grows:
        return _by_queue(evidence, growth, steps_left)
    keeps_graph = holder is not None and holder.keeps_graph
    if steps_left > (_STEPS_WITH_GRAPH if keeps_graph else _STEPS_WITHOUT):
        return None

    summary = f"Memory grows by {number(growth)} MB a step, and will be full after about {number(steps_left, 2)} steps"
    if holder:
        summary += f", because `{holder.name}` keeps each result{' with its autograd graph' if keeps_graph else ''}"
    trials = []
    if keeps_graph and not script.trains and not evidence.edit_obstacle("no-grad"):
        advice = evidence.words.no_gradients
        trials.append(Trial(use("no-grad")))
    elif keeps_graph:
        advice = evidence.words.keep_detached
    else:
        advice = evidence.words.keep_less
    cost = sum(wait.ms for wait in evidence.profile.stalls if wait.cause is Cause.ALLOCATING)
    where = [holder.place] if holder else place_of(script.site)
    claim = RULE.claim(cost, summary + ".", advice, where=where, trials=trials, wrong=True)
    claim.finding.cost_mb = growth
    return claim


def _by_queue(evidence: Evidence, growth: float, steps_left: float) -> Claim | None:
    script = evidence.script
    if script is None or steps_left > min(_STEPS_WITH_GRAPH, script.job_steps or _STEPS_WITH_GRAPH):
        return None
    claim = RULE.claim(
        0.0,
        f"Memory grows by {number(growth)} MB a step, and will be full after about {number(steps_left, 2)} steps. The "
        "loop never waits for the engine, whose queue keeps the arrays of every step that it has yet to run.",
        evidence.words.wait_each_step,
        where=place_of(script.site),
        trials=[Trial(use("wait-each-step"))],
        wrong=True,
    )
    claim.finding.cost_mb = growth
    return claim


def _stays_level(attempt: Attempt) -> bool:
    before, after = (median(block.growth_mb for block in blocks) for blocks in (attempt.before, attempt.after))
    return after < _GROWTH_LEFT * before


def _only_wanders(subject: Variant, evidence: Evidence) -> bool:
    """With batches of varying size, a few blocks in a row can rise by chance."""
    falls = [-block.growth_mb * block.steps for each in (subject, *evidence.variants.values()) for block in each.blocks]
    return median(block.growth_mb * block.steps for block in subject.blocks) <= 2 * max(falls)


RULE = Rule(
    "memory-growth",
    __doc__,
    check,
    before="""\
for x in batches:
    scores.append(model(x))
""",
    after="""\
with torch.no_grad():
    for x in batches:
        scores.append(model(x))
""",
    kind="memory",
    symptoms=("oom",),
    is_cured=_stays_level,
    headline="But the job will run out of memory.",
    explains_idle=True,
)
