"""`.item()` and its kind, or GradScaler, make the host wait for the device, which then waits for the host.

**Evidence.** The step's launches are replayed with and without its synchronising calls, at the pace that the host has
without the profiler. The difference is the cost. Time inside such a call is no cost, since the device is busy.

**Remedy.** Keep running totals on the device and read them every 100 steps. For GradScaler, use bf16 or a fused
Adam.

**False alarms.** A synchronisation that the algorithm needs, as in decoding until a stop token.
"""

from ampdoctor.record.profile import Cause
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms
from ampdoctor.traces.ledger import SYNC
from ampdoctor.traces.pacing import USUAL_HOST_SHARE, at_share

# A place is listed if it costs this share of the worst one.
_MINOR_SHARE = 0.1


def check(evidence: Evidence) -> Claim | None:
    syncs, script = evidence.profile.syncs, evidence.script
    cost = evidence.profile.ledger.get(SYNC, 0.0)
    if not evidence.is_live and evidence.profile.paces:
        pace = at_share(evidence.profile.paces, USUAL_HOST_SHARE)
        cost = pace.step_ms - pace.unsynced_ms
    if not syncs or not evidence.matters(cost):
        return None
    first = syncs[0]
    what, advice = evidence.words.sync(first.cause)
    trials = []
    # Only Adam can safely leave the check to its fused kernel.
    fuses = script is None or (evidence.words.can_fuse_update and all(each.name != "SGD" for each in script.optimizers))
    if first.cause is Cause.OVERFLOW_CHECK and fuses:
        advice = f"Use {evidence.words.fused_optimizer()}, which checks on the device, or bf16, which needs no scaler."
        trials = [Trial(use("fused-optimizer"))] if script else []
    how_often = "once" if first.calls == 1 else f"{first.calls:.3g} times"
    how_often += " a step" if evidence.profile.steps else ""
    return RULE.claim(
        cost,
        f"{what or first.place.op} stops the host {how_often}, and the device then idles for {ms(cost)}.",
        advice,
        where=[wait.place for wait in syncs if wait.ms > _MINOR_SHARE * first.ms],
        trials=trials,
    )


RULE = Rule(
    "host-sync",
    __doc__,
    check,
    before="""\
for x, y in loader:
    total += train_step(x, y).item()
""",
    after="""\
for x, y in loader:
    total += train_step(x, y).detach()
print(total.item())
""",
)
