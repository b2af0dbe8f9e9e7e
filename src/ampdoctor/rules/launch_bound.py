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

from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change, RemedyUse
from ampdoctor.rules.debug_mode import stops_the_host
from ampdoctor.rules.evidence import Claim, Evidence, Rule, places_of, total_ms
from ampdoctor.rules.wording import can_fuse, compiled, fused_optimizer, ms, number, torch_dtype
from ampdoctor.traces.ledger import HOST
from ampdoctor.traces.operators import is_tiny
from ampdoctor.traces.pacing import USUAL_HOST_SHARE, at_share

# Launching a kernel from PyTorch takes 5 to 30 us. Far longer gaps are some other work of the host's.
_LONGEST_GAP_MS = 0.25
_SMALLEST_SHARE = 0.1


def check(evidence: Evidence) -> Claim | None:
    profile, script = evidence.profile, evidence.script
    if stops_the_host(evidence) or "wrong-device" in evidence.fired or not profile.has_clock:
        return None
    if not profile.on_gpu:
        return _on_cpu(evidence)
    operators = [
        op for op in profile.operators if id(op) not in evidence.claimed or "fallback-kernel" not in evidence.fired
    ]
    launches = sum(operator.launches for operator in operators)
    idle = sum(
        operator.idle_ms for operator in operators if "shape-churn" not in evidence.fired or not operator.stall_ms
    )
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
    advice = f"Launch less: {compiled(script, 'reduce-overhead')} or CUDA graphs"
    if script and script.is_distributed:
        advice = f"Launch less: {compiled(script)}"
    advice += f", {fused_optimizer(script)}, or a larger batch." if can_fuse(script) else ", or a larger batch."
    if _lost_encoder_fast_path(evidence):
        facts.append("fp32 takes nn.TransformerEncoder's fused inference path, which autocast turns off.")
        advice = f"Take autocast out, and cast the model and its input with .to({torch_dtype(evidence.dtype)})."
    return RULE.claim(
        cost,
        "The GPU idles between short kernels, since the host cannot launch them fast enough.",
        advice if profile.format != "xla" else "Compile the whole step with XLA, or use a larger batch.",
        where=[wait.place for wait in profile.host_lines[:3]] or places_of(operators)[:1],
        evidence=facts,
        trials=_trials(evidence),
    )


def _trials(evidence: Evidence) -> list[Trial]:
    script = evidence.script
    graphs = (
        [] if (script and script.is_distributed) or evidence.obstacle("cuda-graphs") else [RemedyUse("cuda-graphs")]
    )
    if not can_fuse(script):
        return [Trial(Change(remedies=graphs))] if graphs else []
    fused, optimizer_ms = [RemedyUse("fused-optimizer")], evidence.profile.time_in("optimizer")
    choices = [graphs + fused, fused] if graphs else [fused]
    return [Trial(Change(remedies=remedies), unrelated_ms=optimizer_ms) for remedies in choices]


def _lost_encoder_fast_path(evidence: Evidence) -> bool:
    """Eager PyTorch fuses an activation into its matmul on that path alone."""
    before, after = (
        profile is not None and any(operator.name == "aten::_addmm_activation" for operator in profile.operators)
        for profile in (evidence.baseline, evidence.profile)
    )
    return before and not after


def _on_cpu(evidence: Evidence) -> Claim | None:
    profile = evidence.profile
    operators = evidence.operators()
    calls, tiny = sum(operator.calls for operator in operators), list(filter(is_tiny, operators))
    overhead = profile.ledger.get(HOST, 0.0) + total_ms(tiny)
    if not evidence.is_live or not calls or overhead < 0.4 * profile.step_ms or overhead / calls > _LONGEST_GAP_MS:
        return None
    is_slower = evidence.subject and evidence.subject.is_slower_than_fp32
    return RULE.claim(
        overhead,
        f"The operators are so small that Python and dispatch take {overhead / profile.step_ms:.0%} of the step.",
        "Use a larger batch. At this size, fp32 avoids the casts." if is_slower else "Use a larger batch.",
        where=[wait.place for wait in profile.host_lines[:3]],
    )


RULE = Rule("launch-bound", __doc__, check)
