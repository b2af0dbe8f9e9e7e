"""The peak is weights, gradients and optimizer state, which autocast leaves in fp32.

With Adam they take 16 bytes for each weight in any precision, and its usual update needs 4 more for a moment. Autocast
shrinks only activations.

**Evidence.** They hold 70% of the peak, and the peak is over 90% of fp32's. The rule is silent
below 8 GB on a large GPU.

**Remedy.** A fused optimizer needs no temporaries. Beyond that: an 8-bit optimizer, sharding, or training fewer
weights. For inference, store the weights in half precision.

**False alarms.** None is known.
"""

from ampdoctor.probe.memory_rows import STATE, TEMPORARIES
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence
from ampdoctor.rules.memory.common import holding, ledger_if_no_smaller
from ampdoctor.rules.rule import Cure, Rule
from ampdoctor.rules.wording import size

_SMALLEST_SHARE, _OF_FP32 = 0.7, 0.9
# Every job with small batches is like this, so it takes a larger peak to be worth a finding.
_TIMES_SMALLEST, _TIMES_SMALLEST_ON_CPU = 8, 2


def check(evidence: Evidence) -> Claim | None:
    script, words = evidence.script, evidence.words
    ledger = ledger_if_no_smaller(
        evidence, _OF_FP32, _TIMES_SMALLEST if evidence.profile.on_gpu else _TIMES_SMALLEST_ON_CPU
    )
    if ledger is None or script is None or script.casts_weights or ledger.share(*STATE) < _SMALLEST_SHARE:
        return None
    parts = ", ".join(f"{row} {size(ledger.mb(row))}" for row in STATE if ledger.share(row) >= 0.01)
    summary = f"{ledger.share(*STATE):.0%} of the peak is in fp32 whatever autocast does: {parts}."
    advice = "Use an 8-bit optimizer, shard the state across GPUs, or train fewer weights."
    if not (script.trains or script.optimizers):
        advice = (
            f"Store the linear and convolution weights in half precision, with {words.store_in_half(evidence.dtype)}."
        )
    fused = Trial(use("fused-optimizer"), advice=f"Use {words.fused_optimizer()}, which needs no temporaries.")
    return holding(
        RULE, evidence, STATE, summary, advice, [fused] if words.can_fuse_update and ledger.mb(TEMPORARIES) else []
    )


RULE = Rule(
    "fp32-state",
    __doc__,
    check,
    before="optimizer = torch.optim.AdamW(model.parameters())",
    after="optimizer = torch.optim.AdamW(model.parameters(), fused=True)",
    kind="memory",
    cure=Cure.LESS_MEMORY,
    symptoms=("oom", "memory"),
    headline="the peak is state that stays in fp32",
)
