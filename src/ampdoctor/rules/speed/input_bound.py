"""The step waits for data, which takes as long in any precision.

**Evidence.** The device idles while the host is in a DataLoader, in a call that returns the batch (a generator, a
tokenizer, a queue, a pool), or preparing and uploading tensors outside the model. `run` times the loader without the
profiler, and discards blocks whose batches were prepared during an earlier variant. Workers that keep a step waiting
for a fifth of its time hide every other cost, so the finding then comes first.

**Remedy.** More loader workers and pinned memory; cheaper decoding and augmentation, or doing them on the GPU.
Where workers cannot be added, a replayed batch shows what a perfect loader would give.

**False alarms.** A trace that begins with an epoch includes the start of the workers.
"""

import math

from ampdoctor.frameworks.options import arguments_for
from ampdoctor.record.profile import Cause
from ampdoctor.record.results import Trial
from ampdoctor.record.setting import Change, use
from ampdoctor.rules.evidence import Claim, Evidence, place_of
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms
from ampdoctor.traces.ledger import INPUT

_MOST_WORKERS = 16
_PACING_SHARE = 0.2
# A place is listed if it holds this share of the wait.
_MINOR_SHARE = 0.1
# Workers share cores and memory, so somewhat more are needed than the division gives.
_MARGIN = 1.5
# No step takes less than this share of the present one, however fast its input.
_SMALLEST_SHARE_LEFT = 0.02


def check(evidence: Evidence) -> Claim | None:
    profile, script, words = evidence.profile, evidence.script, evidence.words
    cost = profile.ledger.get(INPUT, 0.0)
    if not evidence.matters(cost):
        return None
    loader = script.loader if script else None
    source = profile.inputs[0].cause if profile.inputs else Cause.LOADER
    blocks = evidence.subject.blocks if evidence.subject else []
    is_timed = loader or (script and script.queue)
    if is_timed and blocks and sum(block.loader_ms for block in blocks) / len(blocks) > cost / 2:
        source = Cause.LOADER
    where = [wait.place for wait in profile.inputs if wait.ms > _MINOR_SHARE * cost]
    facts, trials = [], []
    queue = script.queue if script and source is not Cause.PREPARING else None
    if queue:
        what, where = "the threads or processes that prepare its batches", place_of(queue)
        advice = "Use more of them, or make each batch cheaper to prepare."
    elif source is not Cause.PREPARING:
        serial = loader.workers == 0 if loader else source is Cause.SERIAL_LOADER
        workers = _workers_needed(evidence, cost)
        what = f"a {words.loader} that has no workers" if serial else f"the {words.loader}"
        advice = words.add_workers(workers, profile.on_gpu)
        if loader and loader.workers >= workers:
            advice = (
                f"Its {loader.workers} workers cannot keep up. Make samples cheaper to read, or augment on the GPU."
            )
        else:
            if obstacle := evidence.edit_obstacle("loader-workers"):
                advice = f"Make samples cheaper to read. More workers are not safe until you change this: {obstacle}."
            if not evidence.obstacle("loader-workers"):
                origin = words.origin("workers")
                if origin and not obstacle and (arguments := arguments_for(origin, workers)):
                    trials.append(Trial(Change(args=arguments)))
                ahead = words.by_recipe(f"Load batches ahead in {workers} workers") if obstacle else None
                trials.append(Trial(use("loader-workers", workers=workers), advice=ahead and f"{advice} Or: {ahead}"))
        cheaper = "Make the samples cheaper to load, or prepare the batches once and keep them."
        trials.append(Trial(use("replay-batch"), decisive=True, advice=cheaper, is_bound=True))
        where = (place_of(loader.site) if loader else []) or where
    elif script and script.manual_steps and not script.models:
        return None  # with no model in sight, nothing tells its input from its work
    else:
        what = "the host to prepare or upload its input"
        has_environment = evidence.environment.versions.keys() & {"gym", "gymnasium"}
        advice = "Step several environments at once, or use a faster one." if has_environment else words.prepare_ahead
    if script and script.ranks > 1 and blocks and blocks[0].rank_loader_ms:
        waits = blocks[0].rank_loader_ms
        facts.append(f"Rank {waits.index(max(waits))} waits longest, and the other ranks wait for it.")
    summary = f"Each step waits {ms(cost)} for {what}: {cost / profile.step_ms:.0%} of its time, in any precision."
    sets_pace = bool(queue or (loader and loader.workers and trials)) and cost > _PACING_SHARE * profile.step_ms
    facts += ["While the workers cannot keep up, a faster step only waits longer."] * (sets_pace and not queue)
    claim = RULE.claim(cost, summary, advice, where=where, evidence=facts, trials=trials)
    claim.finding.sets_pace = sets_pace
    return claim


def _workers_needed(evidence: Evidence, wait_ms: float) -> int:
    loader, cpu = evidence.script.loader if evidence.script else None, evidence.environment.cpu
    step_ms = evidence.profile.step_ms
    batch_ms = step_ms * loader.workers if loader and loader.workers else wait_ms
    needed = math.ceil(_MARGIN * batch_ms / max(step_ms - wait_ms, _SMALLEST_SHARE_LEFT * step_ms))
    # The loop and the pinning thread need cores too. Workers that wait on storage need none, so a small machine gets 8.
    most = max(8, min(_MOST_WORKERS, (cpu.processors or 0) * 3 // 4 if cpu else 0))
    return max(2, min(needed, most))


RULE = Rule(
    "input-bound",
    __doc__,
    check,
    before="loader = DataLoader(images, batch_size=256)",
    after="loader = DataLoader(images, batch_size=256, num_workers=8, pin_memory=True)",
)
