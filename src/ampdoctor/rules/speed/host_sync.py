"""`.item()` and its kind, or GradScaler, make the host wait for the device, which then waits for the host.

**Evidence.** The step's launches are replayed with and without its synchronising calls, at the pace that the host has
without the profiler. The difference is the cost. Time inside such a call is no cost, since the device is busy.
`run` adds the kernels that such a line launches, as for `if torch.isinf(x).any():`.

**Remedy.** Keep running totals on the device and read them every 100 steps. For GradScaler, use bf16 or a fused
Adam. `run` tries edits for totals, conditions and uploads on a copy. The Hugging Face Trainer itself waits twice a
step, which the remedy `no-trainer-waits` stops.

**False alarms.** A synchronisation that the algorithm needs, as in decoding until a stop token.
"""

from ampdoctor.record.profile import HEAVY, Cause, Operator, Wait
from ampdoctor.record.results import Rewrite, Trial
from ampdoctor.record.setting import use
from ampdoctor.rules.evidence import Claim, Evidence, sites_of
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms
from ampdoctor.traces.ledger import SYNC
from ampdoctor.traces.pacing import USUAL_HOST_SHARE, at_share

# A place is listed if it costs this share of the worst one.
_MINOR_SHARE = 0.1
_FOR_THE_TRAINER = (
    'Give TrainingArguments logging_nan_inf_filter=False and accelerator_config={"non_blocking": True}. '
    "The logs then show a loss that is not finite."
)


def check(evidence: Evidence) -> Claim | None:
    syncs, script, words = evidence.profile.syncs, evidence.script, evidence.words
    idle = evidence.profile.ledger.get(SYNC, 0.0)
    if not evidence.is_live and evidence.profile.paces:
        pace = at_share(evidence.profile.paces, USUAL_HOST_SHARE)
        idle = pace.step_ms - pace.unsynced_ms
    own = _launched_for(syncs, evidence)
    cost = idle + sum(operator.ms + operator.idle_ms for operator in own)
    if not syncs or not evidence.matters(cost):
        return None
    first = syncs[0]
    what, advice = words.sync(first.cause)
    listed = [wait for wait in syncs if wait.ms > _MINOR_SHARE * first.ms]
    trials = _edits(evidence, syncs)
    if script and script.trains_in_transformers:
        trials.append(Trial(use("no-trainer-waits"), advice=_FOR_THE_TRAINER, is_partial=True))
    # Only Adam can safely leave the check to its fused kernel.
    fuses = script is None or (words.can_fuse_update and all(each.name != "SGD" for each in script.optimizers))
    if first.cause is Cause.OVERFLOW_CHECK and fuses:
        fused = f"Use {words.fused_optimizer()}, which checks on the device"
        advice = f"{fused}, or bf16, which needs no scaler."
        trials = [Trial(use("fused-optimizer"), advice=f"{fused}."), *trials] if script else []
    calls = sum(
        wait.calls for wait in syncs if (wait.cause, *sites_of([wait.place])) == (first.cause, *sites_of([first.place]))
    )
    how_often = "once" if calls == 1 else f"{round(calls, 1):,.10g} times"
    how_often += " a step" if evidence.profile.steps else ""
    launches = sum(operator.launches for operator in own)
    return RULE.claim(
        cost,
        f"{what or first.place.op} stops the host {how_often}, which costs {ms(cost)}.",
        advice,
        where=[wait.place for wait in listed],
        evidence=[f"That includes {launches:,.0f} kernels which those lines launch."] if launches > 2 * calls else [],
        trials=trials,
        operators=own,
        idle_before=own,
    )


def _launched_for(syncs: list[Wait], evidence: Evidence) -> list[Operator]:
    """The small kernels that compute the value which a line reads. Only a live run knows the very line."""
    reads = [wait.place for wait in syncs if wait.cause is Cause.SCALAR_READ and evidence.is_live]
    computing = sites_of(op for op in evidence.profile.operators if op.backward or op.kind in (*HEAVY, "optimizer"))
    lines = set(sites_of(reads)) - set(computing)
    return [operator for operator in evidence.operators() if (operator.file, operator.line) in lines]


def _edits(evidence: Evidence, syncs: list[Wait]) -> list[Trial]:
    """Costliest first. One wait that stays can hide what removing another gains."""
    copies = [(op, name) for op in evidence.profile.operators for name in op.kernels if name.startswith("Memcpy")]
    downloads = sites_of(operator for operator, name in copies if "DtoH" in name)
    reads = [wait for wait in syncs if wait.cause is Cause.SCALAR_READ]
    uploads = [wait for wait in syncs if wait.cause is Cause.COPY and not set(sites_of([wait.place])) & set(downloads)]
    choices = [
        (reads, "no-conditions", "Take the tensor out of that condition."),
        (reads, "later-reads", "Keep the value on the device, and read it only where it is used."),
        (uploads, "non-blocking-copies", "Upload with non_blocking=True."),
    ]
    total = sum(wait.ms for wait in syncs)
    return [
        trial
        for waits, name, advice in sorted(choices, key=lambda choice: -sum(wait.ms for wait in choice[0]))
        if sum(wait.ms for wait in waits) > _MINOR_SHARE * total
        for trial in evidence.edit(Rewrite(name, sites_of(wait.place for wait in waits)), advice)
    ]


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
