"""The largest activations stay in fp32, so half precision saves little memory.

Autocast runs losses, softmax and norms in fp32. With a large vocabulary the logits alone can be most of the peak, and
so can the scores of attention that is not fused.

**Evidence.** Activations in fp32, with their gradients, hold 40% of the peak, and the peak is over
three quarters of fp32's.

**Remedy.** The output layer and the loss in chunks; fused attention; activation checkpointing.

**False alarms.** None is known.
"""

from ampdoctor.probe.memory_rows import FP32_ACTIVATIONS
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence
from ampdoctor.rules.memory.common import FITTING, holding, ledger_if_no_smaller
from ampdoctor.rules.rule import Cure, Rule
from ampdoctor.rules.wording import size

_SMALLEST_SHARE, _OF_FP32 = 0.4, 0.75
_REMEDIES = {
    "chunked-loss": "Compute the output layer and the loss in checkpointed chunks of rows",
    "checkpoint-blocks": "Use activation checkpointing",
}


def check(evidence: Evidence) -> Claim | None:
    ledger, script = ledger_if_no_smaller(evidence, _OF_FP32), evidence.script
    if ledger is None or ledger.share(FP32_ACTIVATIONS) < _SMALLEST_SHARE:
        return None
    summary = (
        f"{size(ledger.mb(FP32_ACTIVATIONS))} of activations, {ledger.share(FP32_ACTIVATIONS):.0%} of the peak, "
        "are in fp32."
    )
    trials = [
        Trial(use(name), advice=evidence.words.by_recipe(what, FITTING))
        for name, what in _REMEDIES.items()
        if script and script.trains and not evidence.obstacle(name)
    ]
    advice = "Work through those tensors in chunks, or keep them in half precision."
    return holding(RULE, evidence, (FP32_ACTIVATIONS,), summary, advice, trials)


RULE = Rule(
    "fp32-activations",
    __doc__,
    check,
    before='loss = F.cross_entropy(head(hidden).float(), targets, reduction="sum")',
    after="""\
def part(rows, labels):
    return F.cross_entropy(head(rows).float(), labels, reduction="sum")


loss = sum(checkpoint(part, *pair, use_reentrant=False) for pair in zip(hidden.chunk(8), targets.chunk(8)))
""",
    kind="memory",
    cure=Cure.LESS_MEMORY,
    symptoms=("oom", "memory"),
    headline="its largest activations stay in fp32",
)
