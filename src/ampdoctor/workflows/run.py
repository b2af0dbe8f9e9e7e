"""Diagnoses a running script: observe, time, profile, examine its memory and values, judge, prove."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from msgspec import structs

from ampdoctor.edits.origins import origins_of
from ampdoctor.errors import AmpdoctorError, OutOfMemory, ScriptFailed
from ampdoctor.measure import stats, stopwatches
from ampdoctor.measure.cures import Cures
from ampdoctor.measure.memory import memory_of
from ampdoctor.measure.profiles import fitted, profile_ranks
from ampdoctor.measure.proof import Prover
from ampdoctor.measure.side_variants import with_side_variants
from ampdoctor.measure.source import line_that_grows
from ampdoctor.measure.timer import Timer, TimingInterrupted
from ampdoctor.measure.timings import Timing
from ampdoctor.measure.twin.judge import Judge
from ampdoctor.measure.variants import equal_variant, kept_dtype, variants_for
from ampdoctor.probe import wire
from ampdoctor.process.events import carry_out
from ampdoctor.process.gpu import GpuWatch
from ampdoctor.process.pool import ProcessPool
from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import HALF, Place
from ampdoctor.record.replies import saved_as
from ampdoctor.record.results import OUT_OF_MEMORY, Finding, Rank
from ampdoctor.record.run import Record
from ampdoctor.record.script import Holder, Phase, Script
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.remedies import catalog
from ampdoctor.traces.ledger import straggler
from ampdoctor.workflows import numbers
from ampdoctor.workflows.drafting import with_edits
from ampdoctor.workflows.early_overflow import examine_early_end
from ampdoctor.workflows.examination import Examination, record_of
from ampdoctor.workflows.out_of_memory import diagnose_out_of_memory

DEFAULT_BUDGET_S = 30.0
_VERDICT_SHARE, _SIDE_SHARE, _PAUSE_SHARE = 0.4, 0.1, 0.3
_OVERTIME_S = 20.0  # which the default budget adds for a verdict that is still undecided
# After this share of the budget, the proofs need the rest more than these variants need a profile.
_PROFILING_SHARE, _SIDE_VARIANTS = 0.6, ("ieee", "tf32")
_MEMORY_S = 2.0  # after this they get no memory ledger either
_SMALLEST_GROWTH_MB = 0.01
_MOST_PROFILES = 2
_REPLAY_S, _DEFAULT_REPLAY_S, _SHORT_REPLAY_STEPS = 15.0, 45.0, 60
_TIMERS_UNCHECKED = "The script's own timers were not all checked. That takes a --budget of over {:,} s."


def diagnose(pool: ProcessPool) -> Record | None:
    """None on a node that only follows another's lead."""
    try:
        outcome = carry_out(lambda: stages(pool), pool)
    except OutOfMemory as error:
        return diagnose_out_of_memory(pool, error).record
    return None if outcome is None else record_of(outcome.latest, pool, outcome.interrupted)


def stages(pool: ProcessPool) -> Iterator[Examination]:
    try:
        yield from _stages(pool)
    except AmpdoctorError:
        examined = examine_early_end(pool) if pool.options.twin_runs else None
        if examined is None:
            raise
        yield (examined := replace(examined, findings=_findings(examined)))
        if pool.options.prove:
            yield from cured(examined, examined.twin_judge())


def _stages(pool: ProcessPool) -> Iterator[Examination]:
    budget = pool.options.budget or DEFAULT_BUDGET_S
    with GpuWatch() as gpu:
        yield (examined := observe(pool))
        for examined in _time_variants(examined, budget):  # noqa: B020
            yield examined
        yield (examined := _find_holders(examined))
        yield (examined := _find_obstacles(examined))
        # The subject comes last, since its process goes on to serve the stages after this one.
        in_turn = list(enumerate(examined.variants.distinct(examined.subject_name, "fp32")))
        for index, timing in in_turn if examined.script.family == "torch" else in_turn[::-1]:
            if index < 2 or timing.name not in _SIDE_VARIANTS or pool.clock() < _PROFILING_SHARE * budget:
                yield (examined := profile(examined, timing, index))
                if pool.restarts or any(each.alone for _, each in in_turn):  # while its process is there
                    examined = _clocked(partial(_with_memory, timing=timing))(examined)
        for stage in (notice_fixed_half, _clocked(_measure_memory), _clocked(numbers.inspect_values)):
            yield (examined := stage(examined))
        yield (examined := with_gpu_state(examined, gpu))
    judge = examined.twin_judge()
    prover = Prover(examined.timer, examined.subject, examined.variants.distinct(), judge.edit)
    if pool.may_start_together and pool.options.twin_runs:
        pool.expect(prover.to_time(_findings(examined)) if pool.options.prove else [examined.subject])
    yield (examined := _read_stopwatches(examined))
    if pool.options.twin_runs:
        yield (examined := _clocked(numbers.follow_values)(examined))
        yield (examined := _clocked(partial(numbers.compare_with_fp32, judge=judge))(examined))
    findings = _findings(examined)
    yield replace(examined, findings=findings)
    if pool.options.prove:
        seconds = max(0.0, budget - pool.clock())
        for proven in prover.prove(findings, seconds):
            yield (examined := replace(examined, findings=proven))
        yield from cured(replace(examined, findings=examined.findings or findings), judge)


def _findings(examined: Examination) -> list[Finding]:
    return [with_edits(finding, examined) for finding in examined.judged().findings]


def cured(examined: Examination, judge: Judge) -> Iterator[Examination]:
    record = examined.judged()
    for findings in Cures(examined.timer, judge, examined.subject, record).prove(record.findings):
        yield replace(examined, findings=findings)


def _clocked(stage: Callable[[Examination], Examination]) -> Callable[[Examination], Examination]:
    """Such a stage comes on top of the budget."""

    def run(examined: Examination) -> Examination:
        pool = examined.timer.pool
        began = time.monotonic() - pool.start_up_s
        with pool.clock.stopped():
            examined = stage(examined)
        return replace(examined, checking_s=examined.checking_s + time.monotonic() - pool.start_up_s - began)

    return run


def observe(pool: ProcessPool) -> Examination:
    stats.load_meanwhile()
    observed = pool.observe()
    environment = saved_as(observed.environment, Environment)
    script = _with_history(saved_as(observed.script, Script), pool)
    script.on_cpu = observed.environment.device.kind == "cpu"
    device = environment.device
    assert device is not None
    script.files = observed.files
    script.origins = origins_of(script, observed.options)
    timer, pool.own_precision = Timer(pool, device, script), equal_variant(script) or AS_WRITTEN
    timer.outside.early_s = observed.early_pause_s
    return Examination(timer, device, environment, script, variants_for(script, device, observed.unavailable))


def profile(examined: Examination, timing: Timing, index: int) -> Examination:
    """`index` is its place among the variants: the first is the subject, and the second its baseline."""
    if not timing.blocks or (timing.error and not timing.is_as_written):
        return examined
    # One hiccup inside a short operator must not cost a variant its place, so such a profile is taken again.
    for _ in range(_MOST_PROFILES):
        ranks, problem = profile_ranks(examined.timer, timing, examined.device.kind in ("cuda", "rocm"), index > 1)
        if problem:
            return replace(examined, notes={"unprofiled": problem} | examined.notes)
        ranks = [fitted(each, timing, rank) for rank, each in enumerate(ranks)]
        if not kept_dtype(timing, ranks[straggler(ranks)]):
            break
    variants = replace(examined.variants, profiles={**examined.variants.profiles, timing.name: ranks[straggler(ranks)]})
    if len(ranks) > 1 and index == 0:
        examined = replace(examined, ranks=[Rank(rank, each.step_ms, each.ledger) for rank, each in enumerate(ranks)])
    return replace(examined, variants=variants)


def notice_fixed_half(examined: Examination) -> Examination:
    """FSDP's policies, apex and casts inside a layer show only in the operators that ran."""
    written = examined.variants.profiles.get(examined.variants[AS_WRITTEN].name)
    dtype = written.main_dtype() if written else None
    if dtype is None or dtype not in HALF or examined.script.half:
        return examined
    script = structs.replace(examined.script, fixed_half=dtype)
    return replace(examined, script=script, variants=examined.variants.with_fixed_half(dtype))


def with_gpu_state(examined: Examination, gpu: GpuWatch) -> Examination:
    state = gpu.state(examined.timer.pool.gpu_uuid)
    return replace(examined, environment=structs.replace(examined.environment, gpu=state))


def _with_history(script: Script, pool: ProcessPool) -> Script:
    history = pool.history
    phases = [Phase(phase.first_call, phase.tf32, phase.models) for phase in history.phases]
    return structs.replace(script, phases=phases, steps_seen=history.steps_seen)


def _time_variants(examined: Examination, budget: float) -> Iterator[Examination]:
    timer, variants, main = examined.timer, examined.variants, (AS_WRITTEN, "fp32", examined.subject_name)
    try:
        # The verdict comes first: a side variant may take long to warm up, or crash a job on several nodes for good.
        timed = timer.compare(variants.distinct(*main, only=True), variants["fp32"], _VERDICT_SHARE * budget)
        variants = variants.updated(timed.timings)
        if timer.pool.options.budget is None and _is_undecided(variants[examined.subject_name], variants["fp32"]):
            pair = variants.distinct(examined.subject_name, "fp32", only=True)
            timed = timer.compare(pair, variants["fp32"], _OVERTIME_S, widest=math.inf)
            variants = variants.updated(timed.timings)
        variants = with_side_variants(timer, variants, _SIDE_SHARE * budget)
        timer.await_pause(variants[AS_WRITTEN], _PAUSE_SHARE * budget)
    except TimingInterrupted as interrupted:
        yield replace(examined, variants=variants.updated(interrupted.timed.timings))
        raise
    script = _with_history(examined.script, timer.pool)
    has_run_out = variants[AS_WRITTEN].error == OUT_OF_MEMORY and not variants[AS_WRITTEN].blocks
    if has_run_out or not any(timing.blocks for timing in variants.distinct()):
        raise (OutOfMemory if has_run_out else ScriptFailed)(
            f"The script failed as written: {variants[AS_WRITTEN].error}\n"
            f"Make it run for a few more steps on its own first. Its whole output is in {timer.pool.log}."
        )
    outside_ms = timer.outside.per_step_ms()
    script = structs.replace(script, tokens=timer.tokens, outside_ms=outside_ms, usual_length=timer.usual_length)
    if len(script.phases) > 1:
        # The script's own blocks mixed its phases. Its half-precision phase stands for it.
        variants = variants.written_as(equal_variant(script) or "fp32")
    yield replace(examined, variants=variants, script=script, stopped_because=timed.stopped_because)


def _is_undecided(subject: Timing, fp32: Timing) -> bool:
    return subject.ran and fp32.ran and stats.compare(fp32.blocks, subject.blocks).verdict == "undecided"


def _measure_memory(examined: Examination) -> Examination:
    began = time.monotonic()
    for index, timing in enumerate(examined.variants.distinct(examined.subject_name, "fp32", *HALF)):
        is_late = index > 1 and timing.name in _SIDE_VARIANTS and time.monotonic() - began > _MEMORY_S
        is_late = is_late or (index > 1 and (timing.step_s or 0) > _MEMORY_S)
        examined = examined if is_late else _with_memory(examined, timing)
        if index == 0 and timing.name not in examined.variants.memory:
            # The others' figures serve only to explain the subject's.
            return replace(examined, variants=replace(examined.variants, memory={}))
    return examined


def _with_memory(examined: Examination, timing: Timing) -> Examination:
    known = examined.variants.memory
    use = memory_of(examined.timer, timing) if timing.ran and timing.name not in known else None
    return (
        replace(examined, variants=replace(examined.variants, memory={**known, timing.name: use})) if use else examined
    )


def _find_holders(examined: Examination) -> Examination:
    subject = examined.subject
    if not subject.blocks or median(block.growth_mb for block in subject.blocks) <= _SMALLEST_GROWTH_MB:
        return examined
    replies = examined.timer.ask(subject, wire.FindHolders()).replies[:1]
    holders = [
        Holder(held.name, Place(held.file, line_that_grows(held.file, held.name)), held.keeps_graph)
        for reply in replies
        for held in reply.growing
    ]
    holders.sort(key=lambda holder: (not holder.keeps_graph, holder.place.line is None))
    return replace(
        examined,
        script=structs.replace(examined.script, holders=holders, queue_grows=any(each.queue_grows for each in replies)),
    )


def _find_obstacles(examined: Examination) -> Examination:
    """Advice, proofs and patches obey the very preconditions that the remedies check."""
    if examined.script.family != "torch":
        return examined
    remedies = [name for name, spec in catalog().items() if "torch" in spec.frameworks]
    replies = examined.timer.ask(examined.variants[AS_WRITTEN], wire.FindObstacles(remedies)).replies
    script = structs.replace(
        examined.script,
        obstacles={name: reason for reply in replies for name, reason in reply.to_remedies.items()},
        edit_obstacles={name: reason for reply in replies for name, reason in reply.to_edits.items()},
    )
    return replace(examined, script=script)


def _read_stopwatches(examined: Examination) -> Examination:
    pool = examined.timer.pool
    script, calls = _with_history(examined.script, pool), pool.calls_per_step
    longest = max(pool.history.readings, key=lambda readings: max((each.calls for each in readings), default=0))
    steps = stopwatches.steps_to_replay(longest, script.phases, calls, examined.device.kind != "cpu" or script.queued)
    if script.queued and script.job_steps and stopwatches.is_still_running(longest, script.phases):
        steps = script.job_steps + 1
    phases = (AS_WRITTEN, "fp32") if len(script.phases) > 1 else (AS_WRITTEN,)
    seconds, notes = steps * max(examined.variants[name].step_s or 0.0 for name in phases), examined.notes
    budget = pool.options.budget
    is_affordable = seconds < max(_REPLAY_S, budget or _DEFAULT_REPLAY_S) or (
        steps <= _SHORT_REPLAY_STEPS and not budget
    )
    if steps and is_affordable and not pool.several_nodes:
        pool.options.progress("Watching the script's own timers")
        pool.replay(steps)
    elif steps and not pool.several_nodes:
        notes = notes | {"timers": _TIMERS_UNCHECKED.format(math.ceil(seconds))}
    watched = max(pool.history.readings, key=lambda readings: sum(each.watched for each in readings))
    found = stopwatches.stopwatches_of(watched, longest, script.phases, calls)
    return replace(examined, script=structs.replace(script, stopwatches=found), notes=notes)
