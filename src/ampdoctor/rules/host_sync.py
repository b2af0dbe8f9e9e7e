"""`.item()` and its kind, or GradScaler, make the host wait for the device, which then waits for the host.

**Evidence.** The step's launches are replayed with and without its synchronising calls, at the pace that the host has
without the profiler. The difference is the cost. Time inside such a call is no cost, since the device is busy.

**Remedy.** Keep running totals on the device and read them every 100 steps. For GradScaler, use bf16 or a fused
Adam.

**False alarms.** A synchronisation that the algorithm needs, as in decoding until a stop token.
"""

from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.debug_mode import stops_the_host
from ampdoctor.rules.evidence import Claim, Evidence, Rule
from ampdoctor.rules.wording import can_fuse, fused_optimizer, ms
from ampdoctor.traces.ledger import SYNC
from ampdoctor.traces.pacing import USUAL_HOST_SHARE, at_share

_NAMES = {
    "aten::_local_scalar_dense": ".item(), or a tensor used as a Python number or condition,",
    "aten::nonzero": "Indexing with a mask, or nonzero(),",
    "aten::copy_": "A blocking copy between host and device",
    "GradScaler.step": "GradScaler's check for overflow",
}


def check(evidence: Evidence) -> Claim | None:
    syncs, script = evidence.profile.syncs, evidence.script
    cost = evidence.profile.ledger.get(SYNC, 0.0)
    if not evidence.is_live and evidence.profile.paces:
        pace = at_share(evidence.profile.paces, USUAL_HOST_SHARE)
        cost = pace.step_ms - pace.unsynced_ms
    if not syncs or not evidence.matters(cost) or stops_the_host(evidence) or "shape-churn" in evidence.fired:
        return None
    first = syncs[0]
    operator = first.place.op or ""
    trials = []
    if operator == "GradScaler.step":
        # Only Adam can safely leave the check to its fused kernel.
        fuses = script is None or (can_fuse(script) and all(each.name != "SGD" for each in script.optimizers))
        fused = f"{fused_optimizer(script)}, which checks on the device, or " if fuses else ""
        advice = f"Use {fused}bf16, which needs no scaler."
        trials = [Trial(use("fused-optimizer"))] if fuses and script else []
    elif operator == "aten::copy_":
        advice = "Upload from pinned memory with non_blocking=True, and fetch results only every 100 steps or so."
    elif operator == "aten::nonzero":
        advice = "Use torch.where or multiply by the mask, so that no shape depends on the data."
    elif "Synchronize" in operator:
        advice = "Remove the synchronize() call once you have finished timing."
    else:
        advice = "Keep the value on the device (total += loss.detach()), and read it only every 100 steps or so."
    what = _NAMES.get(operator, "An explicit synchronize()" if "Synchronize" in operator else operator)
    how_often = "once" if first.calls == 1 else f"{first.calls:.3g} times"
    how_often += " a step" if evidence.profile.steps else ""
    return RULE.claim(
        cost,
        f"{what} stops the host {how_often}, and the device then idles for {ms(cost)}.",
        advice,
        where=[wait.place for wait in syncs if wait.ms > 0.1 * first.ms],
        trials=trials,
    )


RULE = Rule("host-sync", __doc__, check)
