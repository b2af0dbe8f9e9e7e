"""Autocast keeps a half copy of each weight beside the fp32 one, so it needs more memory than fp32 does.

It caches the copies until its outermost block ends, even under `no_grad`.

**Evidence.** The copies hold 15% of the peak, and the peak is above fp32's.

**Remedy.** For inference, `cache_enabled=False`, or weights stored in half precision. In training the backward pass
needs the copies, and activation checkpointing frees them between the passes.

**False alarms.** None is known.
"""

from ampdoctor.probe.memory_rows import CAST_COPIES
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence
from ampdoctor.rules.memory.common import FITTING, holding, ledger_if_no_smaller
from ampdoctor.rules.rule import Cure, Rule
from ampdoctor.rules.wording import size

_SMALLEST_SHARE, _OF_FP32 = 0.15, 1.02


def check(evidence: Evidence) -> Claim | None:
    ledger, words = ledger_if_no_smaller(evidence, _OF_FP32), evidence.words
    if ledger is None or ledger.share(CAST_COPIES) < _SMALLEST_SHARE:
        return None
    summary = f"Autocast keeps {size(ledger.mb(CAST_COPIES))} of {evidence.dtype} copies beside the fp32 weights."
    advice, remedy = words.no_cast_cache, "no-cast-cache"
    if evidence.script and not evidence.script.gradients_off:
        advice, remedy = words.by_recipe("Use activation checkpointing", FITTING), "checkpoint-blocks"
    return holding(
        RULE, evidence, (CAST_COPIES,), summary, advice, [] if evidence.obstacle(remedy) else [Trial(use(remedy))]
    )


RULE = Rule(
    "cast-copies",
    __doc__,
    check,
    before="""\
with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
    y = model(x)
""",
    after="""\
with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
    y = model(x)
""",
    kind="memory",
    cure=Cure.LESS_MEMORY,
    symptoms=("oom", "memory"),
    supersedes=("fp32-state",),
    headline="autocast keeps copies of the weights",
)
