"""The device idles between short kernels, because the host cannot launch them fast enough.

Half precision shortens the kernels and adds casts to launch, so such a step gets slower. On the CPU the same happens
when operators are so small that Python and dispatch take most of the time.

**Evidence.** Idle time between kernels that no other finding explains. `run` takes it from the step as timed without
the profiler. The profiler about doubles the host's time, so for a trace half of that time is counted.

**Remedy.** CUDA graphs, a fused optimizer, `torch.compile(mode="reduce-overhead")` or a larger batch. Failing those,
fp32 launches less.

**False alarms.** Slow Python between steps, such as logging, also leaves the device idle. `run` names the line. Another
program's turns on the GPU look like idle time too. A fused optimizer shortens kernels as well, so only a gain beyond
the optimizer's kernel time proves this finding.
"""

from ampdoctor.record.profile import Role
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change, RemedyUse
from ampdoctor.rules.evidence import Claim, Evidence, places_of, total_ms
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms, number
from ampdoctor.traces.ledger import HOST
from ampdoctor.traces.operators import is_tiny
from ampdoctor.traces.pacing import USUAL_HOST_SHARE, at_share

# Launching a kernel from PyTorch takes 5 to 30 us. Far longer gaps are some other work of the host's.
_LONGEST_GAP_MS = 0.25
_SMALLEST_SHARE = 0.1
# On the CPU some of every step is Python, so it takes more to be a fault.
_SMALLEST_CPU_SHARE = 0.4


def check(evidence: Evidence) -> Claim | None:
    profile = evidence.profile
    if not profile.has_clock:
        return None
    if not profile.on_gpu:
        return _on_cpu(evidence)
    operators = [operator for operator in profile.operators if id(operator) not in evidence.idle_explained]
    launches, idle = sum(op.launches for op in operators), sum(op.idle_ms for op in operators)
    if not launches or idle / launches > _LONGEST_GAP_MS / (1 if evidence.is_live else USUAL_HOST_SHARE):
        return None
    cost = idle
    if not evidence.is_live:
        cost = (idle + profile.busy_ms) * USUAL_HOST_SHARE - profile.busy_ms
        if profile.paces:
            cost = min(cost, at_share(profile.paces, USUAL_HOST_SHARE).unsynced_ms - profile.paces[0].unsynced_ms)
    if cost < _SMALLEST_SHARE * (profile.step_ms - idle + cost) or not evidence.matters(cost):
        return None

    per = "a step" if profile.steps else "in the trace"
    facts = [
        f"{launches:,.0f} kernels {per} average "
        f"{number(1000 * profile.busy_ms / sum(op.launches for op in profile.operators), 2)} us each."
    ]
    if evidence.baseline and evidence.baseline.steps and profile.steps:
        facts.append(f"fp32 launches {sum(operator.launches for operator in evidence.baseline.operators):,.0f}.")
    if casts := sum(operator.launches for operator in operators if operator.kind == "cast"):
        facts.append(f"Casts account for {casts:,.0f} of the half-precision launches.")
    if not evidence.is_live:
        facts.append(
            f"It idles {ms(idle)} under the profiler, which slows the host. The cost is an estimate without it."
        )
    if evidence.environment.gpu and evidence.environment.gpu.other_processes:
        facts.append("Another process was on this GPU, and its turns would look like idle time.")
    advice = evidence.words.launch_less()
    if _lost_encoder_fast_path(evidence):
        facts.append(evidence.words.lost_fast_path)
        advice = evidence.words.cast_model(evidence.dtype)
    return RULE.claim(
        cost,
        "The GPU idles between short kernels, since the host cannot launch them fast enough.",
        advice,
        where=[wait.place for wait in profile.host_lines[:3]] or places_of(operators)[:1],
        evidence=facts,
        trials=_trials(evidence),
    )


def _trials(evidence: Evidence) -> list[Trial]:
    script = evidence.script
    graphs = (
        [] if (script and script.is_distributed) or evidence.obstacle("cuda-graphs") else [RemedyUse("cuda-graphs")]
    )
    if not evidence.words.can_fuse_update:
        return [Trial(Change(remedies=graphs))] if graphs else []
    fused, optimizer_ms = [RemedyUse("fused-optimizer")], evidence.profile.time_in("optimizer")
    choices = [graphs + fused, fused] if graphs else [fused]
    return [Trial(Change(remedies=remedies), unrelated_ms=optimizer_ms) for remedies in choices]


def _lost_encoder_fast_path(evidence: Evidence) -> bool:
    """Eager PyTorch fuses an activation into its matmul on that path alone."""
    before, after = (
        profile is not None and any(operator.role is Role.LINEAR_WITH_ACTIVATION for operator in profile.operators)
        for profile in (evidence.baseline, evidence.profile)
    )
    return before and not after


def _on_cpu(evidence: Evidence) -> Claim | None:
    profile = evidence.profile
    operators = evidence.operators()
    calls, tiny = sum(operator.calls for operator in operators), list(filter(is_tiny, operators))
    overhead = profile.ledger.get(HOST, 0.0) + total_ms(tiny)
    if (
        not evidence.is_live
        or not calls
        or overhead < _SMALLEST_CPU_SHARE * profile.step_ms
        or overhead / calls > _LONGEST_GAP_MS
    ):
        return None
    is_slower = evidence.subject and evidence.subject.is_slower_than_fp32
    return RULE.claim(
        overhead,
        f"The operators are so small that Python and dispatch take {overhead / profile.step_ms:.0%} of the step.",
        "Use a larger batch. At this size, fp32 avoids the casts." if is_slower else "Use a larger batch.",
        where=[wait.place for wait in profile.host_lines[:3]],
    )


RULE = Rule(
    "launch-bound",
    __doc__,
    check,
    before="optimizer = torch.optim.AdamW(model.parameters())",
    after="""\
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
model = torch.compile(model, mode="reduce-overhead")
""",
    explains_idle=True,
)
