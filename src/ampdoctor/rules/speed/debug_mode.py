"""A switch meant for debugging costs time: deterministic algorithms, anomaly detection or blocking launches.

**Evidence.** `run` reads the settings and times the step with them off; it lists the finding only if that gains 5%.
In a trace, anomaly detection shows as a NaN check after every backward node, and `CUDA_LAUNCH_BLOCKING` as launches
that return only when their kernel has ended. Determinism cannot be seen in a trace.

**Remedy.** Switch it off. Without determinism, runs are not repeatable bit for bit. Without the other two, errors
are reported further from their cause.

**False alarms.** None is known.
"""

from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change, RemedyUse
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.rule import Rule
from ampdoctor.traces.ledger import HOST, SYNC

_SWITCHES = {
    "anomaly_detection": "anomaly detection",
    "deterministic_algorithms": "deterministic algorithms",
    "cudnn_deterministic": "deterministic cuDNN",
}
_BLOCKING = "CUDA_LAUNCH_BLOCKING"
# A trace gives a switch away by these shares of its backward nodes and long kernels, if it has a few of them.
_FEWEST_EVENTS, _CHECKED_SHARE, _BLOCKED_SHARE = 3, 0.5, 0.95


def check(evidence: Evidence) -> Claim | None:
    profile, environment = evidence.profile, evidence.environment
    on = [name for name in _SWITCHES if environment.settings.get(name)]
    if not profile.time_in("convolution") and "cudnn_deterministic" in on:
        on.remove("cudnn_deterministic")
    nodes, long_kernels = profile.marks.get("backward_nodes", 0), profile.marks.get("long_kernels", 0)
    if (
        nodes >= _FEWEST_EVENTS
        and profile.marks.get("nan_checks", 0) >= _CHECKED_SHARE * nodes
        and "anomaly_detection" not in on
    ):
        on.append("anomaly_detection")
    blocks = (
        long_kernels >= _FEWEST_EVENTS and profile.marks.get("blocking_launches", 0) >= _BLOCKED_SHARE * long_kernels
    )
    if profile.on_gpu and (blocks or environment.variables.get(_BLOCKING) == "1"):
        on.append("blocking")
    if not on:
        return None

    stops_host = "anomaly_detection" in on or "blocking" in on
    # Determinism's cost shows only in a trial, which then replaces this figure.
    cost = profile.ledger.get(HOST, 0.0) + profile.ledger.get(SYNC, 0.0) if stops_host else 0.0
    if not evidence.is_live and not evidence.matters(cost):
        return None
    change = Change(
        remedies=[RemedyUse("debug-off")] if on != ["blocking"] else [],
        env={_BLOCKING: None} if "blocking" in on else {},
    )
    lost = (
        "Errors will be reported further from their cause." if stops_host else "Runs will no longer repeat bit for bit."
    )
    script, words = evidence.script, evidence.words
    edits = [words.switch_off(name) if name in _SWITCHES else words.unset(_BLOCKING) for name in on]
    return RULE.claim(
        cost,
        f"The job runs with {' and '.join(_SWITCHES.get(name, _BLOCKING) for name in on)} on.",
        f"Switch it off: {'; '.join(edits)}. {lost}",
        operators=evidence.operators("other") if "anomaly_detection" in on else (),
        where=place_of(script.site if script else None),
        trials=[Trial(change, decisive=True)],
        supersedes=cost > 0,
    )


RULE = Rule(
    "debug-mode",
    __doc__,
    check,
    before="torch.autograd.set_detect_anomaly(True)",
    after="torch.autograd.set_detect_anomaly(args.debug)",
    supersedes=("host-sync", "launch-bound"),
    explains_idle=True,
    needs_cost=True,
)
