"""Facts worth knowing that are not findings."""

from collections.abc import Iterator

from ampdoctor.hardware.defects import matching_defects
from ampdoctor.record.profile import HEAVY
from ampdoctor.record.results import Note
from ampdoctor.rules.evidence import Evidence
from ampdoctor.rules.rule import Rule
from ampdoctor.rules.wording import ms, operator_name, times
from ampdoctor.traces.ledger import HOST, REMAINDER

# Below these, a fact changes no decision.
_NOTABLE_SHARE, _NOTABLE_GAIN, _UNKNOWN_SHARE = 0.25, 1.2, 0.005
# Fewer blocks with skipped batches may all be half precision's by chance, as with a validation pass in training mode.
_FEWEST_BLOCKS = 5
# Throttling matters if it shows in this share of the samples, and lowers the clock to this share.
_THROTTLED_SHARE, _LOW_CLOCK = 0.2, 0.85
_HOW_TO_RECORD = {
    "kernels": "It has kernel launches but no kernels, so CUPTI failed while it was recorded and nothing can be said "
    "about the GPU. Check the job's log for CUPTI warnings, and record again with no other profiler attached.",
    "operators": "It has no operators, so kernels are judged by name alone. Record CPU activity too, or use "
    "emit_nvtx().",
    "shapes": "It has no shapes, so alignment, attention patterns and rates are not checked. Use record_shapes=True.",
    "stacks": "It has no stacks, so there are no source lines. Use with_stack=True.",
    "steps": "It has no steps, so times cover the whole file. Call profiler.step() after each one, with a schedule.",
}


def notes_on(evidence: Evidence, fired: list[Rule]) -> list[Note]:
    return [
        *_tf32(evidence),
        *_defects(evidence, fired),
        *_gpu(evidence),
        *_script(evidence, fired),
        *_numbers(evidence, fired),
        *_lost_batches(evidence, fired),
        *_unexplained(evidence, fired),
        *_file(evidence),
    ]


def _tf32(evidence: Evidence) -> Iterator[Note]:
    times_by_dtype = evidence.baseline.heavy_time_by_dtype() if evidence.baseline else {}
    fp32, ieee, tf32 = (evidence.variants.get(name) for name in ("fp32", "ieee", "tf32"))
    if times_by_dtype.get("tf32", 0.0) > _NOTABLE_SHARE * sum(times_by_dtype.values()):
        text = "The fp32 baseline already uses Tensor Cores through TF32, which leaves half precision less to gain."
        if ieee and ieee.step_ms and ieee.is_slower_than_fp32:
            text += f" Strict fp32 takes {ms(ieee.step_ms)}."
        yield Note("tf32-baseline", text)
    elif (
        fp32
        and tf32
        and tf32.versus_fp32
        and tf32.versus_fp32.verdict == "faster"
        and tf32.versus_fp32.speedup > _NOTABLE_GAIN
    ):
        text = f"TF32 alone makes fp32 {times(tf32.versus_fp32.speedup)} faster: {evidence.words.use_tf32}."
        yield Note("tf32-unused", text)


def _defects(evidence: Evidence, fired: list[Rule]) -> Iterator[Note]:
    kinds = {
        op.kind for op in evidence.profile.operators if op.kind in (*HEAVY, "scatter") and evidence.matters(op.ms * 5)
    }
    for defect in matching_defects(evidence.environment, evidence.device):
        if (
            evidence.dtype in defect.dtypes
            and kinds & set(defect.kinds)
            and any(rule.name in defect.rules for rule in fired)
        ):
            yield Note("known-defect", defect.text)


def _gpu(evidence: Evidence) -> Iterator[Note]:
    gpu = evidence.environment.gpu
    if gpu is None or not evidence.profile.on_gpu:
        return
    if gpu.other_processes:
        yield Note(
            "shared-gpu", f"{gpu.other_processes} other process(es) used the GPU meanwhile, which disturbs all timings."
        )
    reasons = [reason for reason, share in gpu.throttled.items() if share > _THROTTLED_SHARE]
    if reasons and gpu.clock_mhz and gpu.max_clock_mhz and gpu.clock_mhz[0] < _LOW_CLOCK * gpu.max_clock_mhz:
        text = (
            f"The GPU's {' and '.join(reasons)} limit lowered its clock to {gpu.clock_mhz[0]} of {gpu.max_clock_mhz} "
            "MHz at times."
        )
        yield Note("throttled", text)


def _script(evidence: Evidence, fired: list[Rule]) -> Iterator[Note]:
    script = evidence.script
    if script is None:
        return
    if len(script.phases) > 1:
        yield Note(
            "phases", f"The script changes precision as it goes. 'Yours' stands for its {script.half or 'first'} phase."
        )
    if script.fixed_half:
        means = "FSDP's mixed precision policy" if script.is_sharded else "casts of its own"
        yield Note(
            "fixed-half",
            f"The script reaches {script.fixed_half} through {means}, which ampdoctor cannot switch off. "
            "Switch that off yourself, run again with --json, and give both records to `ampdoctor compare`.",
        )
    fp32 = evidence.variants.get("fp32")
    first = evidence.subject and evidence.subject.overflow
    is_only_fp32 = evidence.subject is not None and evidence.subject.finite and not first
    if fp32 is not None and not fp32.finite and not is_only_fp32:
        if not (first and first.step):
            yield Note("not-finite", "The outputs are not finite in fp32 either, so precision may not be the cause.")
        elif not evidence.numbers.fp32_fails_too:
            yield Note(
                "not-finite",
                "The timed fp32 steps are not finite either. They change the model's dtype alone, and may start from "
                "weights that had overflowed.",
            )
    elif not any(rule.kind == "numbers" for rule in fired):
        for name, variant in evidence.variants.items():
            if not variant.finite and variant.name == name:
                yield Note(
                    "not-finite", f"The {name} variant's outputs are not finite. Do not use it, however fast it looks."
                )


def _numbers(evidence: Evidence, fired: list[Rule]) -> Iterator[Note]:
    numbers = evidence.numbers
    if numbers.fp32_fails_too:
        yield Note("not-finite", "The run stops being finite in fp32 too, so precision is not the cause of that.")
    elif (first := numbers.hidden_overflow) and not any(rule.name == "overflow" for rule in fired):
        text = f"The result of {operator_name(first.place)} becomes infinite in fp16, though the loss stays finite."
        yield Note("not-finite", f"{text} No cure was proven. Compare with fp32 before you trust fp16.")
    elif any(rule.kind == "numbers" for rule in fired):
        return
    elif numbers.differs and numbers.twin:
        text = (
            f"Against fp32, in twin runs of {numbers.twin.steps} steps, {numbers.twin.reason}. No rule explains that."
        )
        yield Note("differs", f"{text} Compare longer loss curves before you trust {evidence.dtype}.")
    elif numbers.not_examined_because:
        yield Note("unexamined", f"The numbers were not compared with fp32's: {numbers.not_examined_because}.")


def _lost_batches(evidence: Evidence, fired: list[Rule]) -> Iterator[Note]:
    """Seen while timing, but not found again in a run from the start."""
    subject, fp32 = evidence.subject, evidence.variants.get("fp32")
    if subject is None or evidence.numbers.fp32_fails_too or any(rule.kind == "numbers" for rule in fired):
        return
    broken = sum(block.broken_losses for block in subject.blocks)
    skipped = [block.passed_over for block in subject.blocks if block.passed_over]
    is_half_alone = fp32 is not None and fp32.blocks and not any(block.passed_over for block in fp32.blocks)
    if broken:
        seen = f"The loss was not finite in {broken:,} of the timed {evidence.dtype} batches"
    elif len(skipped) >= _FEWEST_BLOCKS and is_half_alone:
        seen = f"No update followed {sum(skipped):,} of the timed {evidence.dtype} batches, unlike in fp32"
    else:
        return
    yield Note("lost-batches", f"{seen}. The cause was not found. `ampdoctor watch` looks for a NaN in the real job.")


def _unexplained(evidence: Evidence, fired: list[Rule]) -> Iterator[Note]:
    profile = evidence.profile
    idle = profile.ledger.get(HOST, 0.0) + profile.ledger.get(REMAINDER, 0.0)
    if (
        any(rule.explains_idle for rule in fired)
        or idle < _NOTABLE_SHARE * profile.step_ms
        or "kernels" in profile.missing
        or not profile.has_clock
    ):
        return
    text = f"For {ms(idle)} of {ms(profile.step_ms)} the host is busy outside any operator, which no precision changes."
    if profile.host_lines and profile.host_lines[0].ms > idle / 3:
        place = profile.host_lines[0].place
        text += f" Most of it is at {place.file}:{place.line}."
    yield Note("unexplained", text if evidence.is_live else f"{text} Part of that is the profiler's own overhead.")


def _file(evidence: Evidence) -> Iterator[Note]:
    profile = evidence.profile
    if profile.unknown_share >= _UNKNOWN_SHARE:
        yield Note(
            "unknown-kernels",
            f"{profile.unknown_share:.1%} of the kernel time is in kernels that ampdoctor does not know.",
        )
    if evidence.is_live:
        return
    if lacks := evidence.words.profile_lacks:
        yield Note(
            "missing", f"This format records no {lacks}, so only some rules can apply. Two profiles say more than one."
        )
    elif not profile.has_clock:
        yield Note(
            "missing",
            "A summary shows no idle time, shapes, steps or source lines. The full trace does: "
            "export_chrome_trace() with record_shapes=True and with_stack=True, or `nsys export --type sqlite`.",
        )
    else:
        for what in ["kernels"] if "kernels" in profile.missing else profile.missing:
            text = _HOW_TO_RECORD[what]
            if profile.format == "nsys":
                text = {
                    "shapes": text.replace("Use ", "Use emit_nvtx with "),
                    "steps": text.partition("Call")[0] + 'Put an NVTX range named "step N" around each.',
                    "stacks": text.partition(" Use")[0],
                }.get(what, text)
            yield Note("missing", text)
