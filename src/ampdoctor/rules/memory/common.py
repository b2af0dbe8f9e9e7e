"""What the rules on a memory ledger share."""

from ampdoctor.hardware.devices import preferred_half
from ampdoctor.probe import memory_rows
from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.profile import Device
from ampdoctor.record.results import OUT_OF_MEMORY, Trial
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Change, use
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import size

FITTING = " --max-memory SIZE"
# A smaller peak troubles nobody.
_SMALLEST_MB, _SMALLEST_CPU_MB, _SMALLEST_SHARE = 1024, 64, 0.1


def has_run_out(evidence: Evidence) -> bool:
    return evidence.subject is not None and evidence.subject.error == OUT_OF_MEMORY


def ledger_if_no_smaller(evidence: Evidence, share_of_fp32: float, times_smallest: float = 1) -> MemoryUse | None:
    """The subject's, if the script's own half precision needs over this share of fp32's memory, or has run out."""
    subject, fp32, device = evidence.subject, evidence.variants.get("fp32"), evidence.device
    if not (subject and subject.memory and device and evidence.script and evidence.script.half):
        return None
    smallest_mb = times_smallest * (_SMALLEST_CPU_MB if device.kind == "cpu" else _SMALLEST_MB)
    is_large = subject.memory.peak_mb >= min(
        smallest_mb, times_smallest * _SMALLEST_SHARE * (device.memory_mb or smallest_mb)
    )
    is_no_smaller = fp32 and fp32.memory and subject.memory.peak_mb > share_of_fp32 * fp32.memory.peak_mb
    return subject.memory if has_run_out(evidence) or (is_large and is_no_smaller) else None


def holding(
    rule: Rule, evidence: Evidence, rows: tuple[str, ...], summary: str, advice: str, trials: list[Trial]
) -> Claim:
    assert evidence.subject and evidence.subject.memory and evidence.script
    ledger, fp32 = evidence.subject.memory, evidence.variants.get("fp32")
    facts = (
        [f"The peak is {size(ledger.peak_mb)}, against {size(fp32.memory.peak_mb)} in fp32."]
        if fp32 and fp32.memory
        else []
    )
    where = [each.place for each in ledger.holders(*rows) if each.place.file] or place_of(evidence.script.site)
    claim = rule.claim(0.0, summary, advice, where=where, evidence=facts, trials=trials)
    claim.finding.cost_mb = ledger.mb(*rows)
    return claim


def saving_moves(ledger: MemoryUse | None, script: Script, device: Device | None) -> list[Change]:
    """Those that may lower this peak, and that a recipe can hold. Where a job ran out early, later rows are missing."""
    trains = script.trains or bool(script.optimizers)

    def holds(share: float, *rows: str) -> bool:
        return ledger is None or ledger.share(*rows) >= share

    chosen = {
        "no-grad": not (trains or script.gradients_off),
        "no-cast-cache": not trains and holds(0.02, memory_rows.CAST_COPIES),
        "fused-optimizer": any(not each.fused for each in script.optimizers) and holds(0.02, memory_rows.TEMPORARIES),
        "chunked-loss": trains and holds(0.1, memory_rows.FP32_ACTIVATIONS, memory_rows.HALF_ACTIVATIONS),
        "checkpoint-blocks": trains and holds(0.1, memory_rows.FP32_ACTIVATIONS, memory_rows.HALF_ACTIVATIONS),
    }
    moves = [use(name) for name, is_chosen in chosen.items() if is_chosen and name not in script.obstacles]
    return moves + ([Change(precision=preferred_half(device))] if device and not script.half else [])
