"""The device idles between short kernels, because the host cannot launch them fast enough.

Half precision shortens the kernels and adds casts to launch, so such a step gets slower. On the CPU the same happens
when operators are so small that Python and dispatch take most of the time.

**Evidence.** Idle time between kernels that no other finding explains. `run` takes it from the step as timed without
the profiler. The profiler about doubles the host's time, so for a trace half of that time is counted.
`run` says how the host's time divides among the passes, the optimizer and lines that launch nothing, such as logging.

**Remedy.** Fewer optimizer groups, CUDA graphs, a fused optimizer, `torch.compile(mode="reduce-overhead")` or a
larger batch. Failing those, fp32 launches less.

**False alarms.** Slow Python between steps, such as logging, also leaves the device idle. `run` names the line. Another
program's turns on the GPU look like idle time too. A fused optimizer shortens kernels as well, so only a gain beyond
the optimizer's kernel time proves this finding.
"""

from collections import defaultdict

from ampdoctor.record.profile import Operator, Place, Role
from ampdoctor.record.results import Rewrite, Trial, shapes_vary
from ampdoctor.record.script import Optimizer
from ampdoctor.record.setting import Change, RemedyUse, use
from ampdoctor.rules.evidence import Claim, Evidence, places_of, total_ms
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import line_of, ms, number
from ampdoctor.traces.ledger import HOST
from ampdoctor.traces.operators import is_tiny
from ampdoctor.traces.pacing import USUAL_HOST_SHARE, at_share

# Launching a kernel from PyTorch takes 5 to 30 us. Far longer gaps are some other work of the host's.
_LONGEST_GAP_MS = 0.25
_SMALLEST_SHARE = 0.1
# On the CPU some of every step is Python, so it takes more to be a fault.
_SMALLEST_CPU_SHARE = 0.4
_IDLE_SHARE = 0.35
_OPTIMIZER = "the optimizer"
_MINOR_SHARE, _MAIN_SHARE = 0.05, 0.25  # of the idle time
# How many times as large a batch is tried. Training needs the memory, and its learning rate has to follow.
_LARGER_IN_TRAINING, _LARGER = 2, 8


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
    parts = _host_time(evidence, operators)
    facts[:0] = [_breakdown(parts, evidence)] if evidence.is_live else []
    advice, trials = evidence.words.launch_less(), _trials(evidence, parts.get(_OPTIMIZER, 0.0) / idle)
    if quiet := _quiet_line(evidence, idle):
        advice = f"Make {_line(quiet)} faster, or run it less often: the GPU waits while it launches nothing."
    elif _lost_encoder_fast_path(evidence):
        facts.append(evidence.words.lost_fast_path)
        advice = evidence.words.cast_model(evidence.dtype)
    return RULE.claim(
        cost,
        "The GPU idles between short kernels, since the host cannot launch them fast enough.",
        advice,
        where=[wait.place for wait in profile.host_lines[:3]] or places_of(operators)[:1],
        evidence=facts,
        trials=trials,
    )


def _host_time(evidence: Evidence, operators: list[Operator]) -> dict[str, float]:
    """The idle time, by what the host was doing."""
    parts: dict[str, float] = defaultdict(float)
    quiet = evidence.profile.quiet_lines()
    parts |= {f"{_line(wait.place)}, which launches nothing": wait.ms for wait in quiet}
    # The next kernel after such a line was charged with that wait.
    charged = sum(wait.ms for wait in quiet)
    for operator in sorted(operators, key=lambda operator: -operator.idle_ms / (operator.launches or 1)):
        idle_ms, charged = max(0.0, operator.idle_ms - charged), max(0.0, charged - operator.idle_ms)
        if operator.kind == "optimizer" or operator.backward:
            parts["the backward pass" if operator.backward else _OPTIMIZER] += idle_ms
        else:
            parts["the forward pass" if operator.module else _line(operator.place)] += idle_ms
    return parts


def _quiet_line(evidence: Evidence, idle_ms: float) -> Place | None:
    """One that launches nothing, and takes most of the idle time."""
    lines = evidence.profile.quiet_lines() if evidence.is_live else []
    return next((wait.place for wait in lines if wait.ms > idle_ms / 2), None)


def _line(place: Place) -> str:
    return line_of((place.file, place.line)) if place.file and place.line else "library code"


def _breakdown(parts: dict[str, float], evidence: Evidence) -> str:
    total, groups = sum(parts.values()), sum(each.groups for each in _with_many_groups(evidence))
    shares = [
        f"{part}{f', with its {groups} groups' if part == _OPTIMIZER and groups else ''} ({part_ms / total:.0%})"
        for part, part_ms in sorted(parts.items(), key=lambda item: -item[1])
        if part_ms >= _MINOR_SHARE * total
    ]
    return f"It waits for {'; '.join(shares) or 'many small parts'}."


def _with_many_groups(evidence: Evidence) -> list[Optimizer]:
    optimizers = evidence.script.optimizers if evidence.script else []
    return [each for each in optimizers if each.groups > 2 * each.distinct_groups + 2]


def _trials(evidence: Evidence, optimizers_share: float) -> list[Trial]:
    script, words, trials = evidence.script, evidence.words, []
    is_main = optimizers_share >= _MAIN_SHARE
    if is_main and (many := _with_many_groups(evidence)):
        rewrite = Rewrite("merged-groups", [each.made_at for each in many if each.made_at])
        rewrite.callees = [each.name for each in many]
        distinct = sum(each.distinct_groups for each in many)
        trials += evidence.edit(rewrite, f"Give the optimizer one group for each distinct set of settings: {distinct}.")
    fused = [RemedyUse("fused-optimizer")] if words.can_fuse_update else []
    optimizer_ms = evidence.profile.time_in("optimizer") if fused else 0.0
    is_fixed = not (evidence.subject and shapes_vary(evidence.subject.blocks))
    if is_fixed and not ((script and (script.is_distributed or script.prompts)) or evidence.obstacle("cuda-graphs")):
        advice = words.by_recipe(f"Replay the model's kernels as CUDA graphs{', and fuse the update' if fused else ''}")
        graphs = Change("fp32" if _stays_with_fp32(evidence) else None, [RemedyUse("cuda-graphs"), *fused])
        trials.append(Trial(graphs, unrelated_ms=optimizer_ms, advice=advice))
    alone = Trial(
        Change(remedies=fused), False, optimizer_ms, f"Use {words.fused_optimizer()}.", is_partial=not is_main
    )
    updates, batch = [alone] if fused else [], _larger_batch(evidence)
    if script and script.prompts:
        advice = words.by_recipe("Decode with a static cache, and replay each token's kernels as CUDA graphs")
        batch.append(Trial(use("static-cache"), advice=advice))
    return trials + (updates + batch if is_main else batch + updates)


def _stays_with_fp32(evidence: Evidence) -> bool:
    """Where a script in fp32 leaves the GPU so idle that half precision has nothing to offer it, even with graphs."""
    fp32, script, subject = evidence.baseline, evidence.script, evidence.subject
    if not (fp32 and script and subject and subject.is_slower_than_fp32) or script.half:
        return False
    return fp32.busy_ms < _IDLE_SHARE * fp32.step_ms


def _larger_batch(evidence: Evidence) -> list[Trial]:
    script = evidence.script
    if script is None or not (script.loader.batch_size if script.loader else script.prompts):
        return []
    times = _LARGER_IN_TRAINING if script.trains else _LARGER
    return [Trial(use("larger-batch", times=times), advice=evidence.words.larger_batch(times))]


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
    # A line that runs no operator, such as a wait, takes as long whatever the operators' size.
    apart = profile.quiet_lines()
    overhead = profile.ledger.get(HOST, 0.0) + total_ms(tiny) - sum(wait.ms for wait in apart)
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
        where=[wait.place for wait in profile.host_lines if wait not in apart][:3],
        trials=_larger_batch(evidence),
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
    is_residual=True,
    explains_idle=True,
)
