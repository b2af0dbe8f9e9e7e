"""As written, the script runs out of memory in its first steps.

**Evidence.** `run` starts it again, follows every tensor from the start, and lists what held the memory when it failed.

**Remedy.** `run` tries the remedies that suit what it found, each in a new process: a chunked loss, activation
checkpointing, a fused optimizer, autocast's cache or gradients off, and half precision. `tune` writes the fastest
that fits as a recipe. Where none does, use a smaller batch and accumulate gradients.

**False alarms.** Another program may hold the GPU's memory. The tensors then fill far less than the device.
"""

from ampdoctor.probe.memory_rows import STATE
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.memory.common import has_run_out
from ampdoctor.rules.rule import Cure, Rule
from ampdoctor.rules.wording import size

_MINOR_SHARE, _MAIN_SHARE = 0.03, 0.7


def check(evidence: Evidence) -> Claim | None:
    if evidence.subject is None or not has_run_out(evidence):
        return None
    ledger, device = evidence.subject.memory, evidence.device
    advice = "Use a smaller batch, and accumulate gradients over several."
    if ledger is None:
        return RULE.claim(
            0.0, "The script runs out of memory, and its tensors could not be followed.", advice, wrong=True
        )
    rows = sorted((row for row in ledger.rows if ledger.share(row) >= _MINOR_SHARE), key=lambda row: -ledger.mb(row))
    summary = f"The script runs out of memory with {size(ledger.peak_mb)} in tensors"
    summary += f": {', '.join(f'{row} {size(ledger.mb(row))}' for row in rows)}." if rows else "."
    facts = [f"No room was left for {ledger.failed_at.op}."] if ledger.failed_at else []
    if device and device.kind != "cpu" and device.memory_mb:
        facts.append(f"The device has {size(device.memory_mb)}, of which other programs may hold some.")
    if ledger.share(*STATE) > _MAIN_SHARE:
        advice = "A smaller batch will hardly help. Use an 8-bit optimizer, shard the model, or train fewer weights."
    where = [*filter(None, [ledger.failed_at]), *(each.place for each in ledger.held if each.place.file)]
    where = where or place_of(evidence.script.site if evidence.script else None)
    claim = RULE.claim(0.0, summary, advice, where=where, evidence=facts, wrong=True)
    claim.finding.cost_mb = ledger.peak_mb
    return claim


RULE = Rule(
    "out-of-memory",
    __doc__,
    check,
    before="""\
for block in self.blocks:
    x = block(x)
""",
    after="""\
for block in self.blocks:
    x = checkpoint(block, x, use_reentrant=False)
""",
    kind="memory",
    cure=Cure.LESS_MEMORY,
    symptoms=("oom", "memory"),
)
